"""What the session asks of a sandbox: streams, terminals, views, narrowing and the aftermath."""

import shlex
import sys
from pathlib import Path

import anyio
import pytest

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.errors import MurError, Refusal
from mur_mcp.sandbox.policy import Bind, Closed, GitGuard, Overlay, ReadOnly, Writable
from tests.support.mur import free_port
from tests.support.sandboxes import OPEN, run, sandboxes

pytestmark = [pytest.mark.anyio, pytest.mark.needs("files", "network")]
needs_namespaces = pytest.mark.needs("sandbox")


def serving(port):
    code = (
        f"import socket; s = socket.create_server(('127.0.0.1', {port})); print(flush=True)\n"
        "while True: s.accept()[0].sendall(b'hello\\n')"
    )
    return f"read < <({shlex.quote(sys.executable)} -Sc {shlex.quote(code)} & echo $! > pid)"


async def read(sandbox, path):
    with await anyio.to_thread.run_sync(sandbox.open_file, path, "r") as file:
        return file.read()


async def write(sandbox, path, content):
    with await anyio.to_thread.run_sync(sandbox.open_file, path, "w") as file:
        file.write(content)


async def test_a_process_takes_input_through_a_pipe_or_a_terminal(mur, backend):
    async with sandboxes(mur, backend) as make, make.open() as sandbox:
        output = bytearray()
        process = await sandbox.spawn(["cat"], interactive=True)
        async with anyio.create_task_group() as group:
            group.start_soon(process.pump, output.extend)
            await process.send(bytes(3 << 20))
            process.close_input()
        assert output == bytes(3 << 20)
        with pytest.raises(BrokenPipeError):
            await process.send(b"late")
        asks = "read -p 'name? ' name </dev/tty; test -t 1 && echo hello $name; stty size"
        process = await sandbox.spawn(["bash", "-c", asks], terminal=True)
        await process.send(b"Ada\n")
        assert (await process.pump(output.extend)).code == 0
        assert output.endswith(b"hello Ada\r\n40 120\r\n")
        assert await run(sandbox, "test -t 1") == (1, "")


async def test_the_aftermath_counts_cpu_memory_and_leftovers_afresh_for_each_job(mur, backend):
    async with sandboxes(mur, backend) as make:
        async with make.open() as busy:
            await run(busy, "head -c 40M /dev/zero | tail >/dev/null; sleep 600 & setsid sleep 600 &")
        async with make.open() as idle:
            await run(idle, "true")
    assert busy.aftermath.killed_leftovers == 2
    assert idle.aftermath.killed_leftovers == 0
    assert 0 < idle.aftermath.cpu_seconds < busy.aftermath.cpu_seconds
    if busy.effective_grants["cgroup"]:
        assert busy.aftermath.peak_memory_bytes > 40 << 20
        assert idle.aftermath.peak_memory_bytes < 8 << 20


async def test_a_port_counts_only_for_the_job_that_listens_on_it(mur, backend):
    port = free_port()
    async with sandboxes(mur, backend) as make, make.open() as service, make.open() as other:
        await run(other, "sleep 600 &")
        assert not service.listens_on(port)
        await run(service, serving(port))
        assert service.listens_on(port)
        assert not other.listens_on(port)
        assert await service.publish(port) is None


async def test_closed_paths_and_narrowed_sandboxes(mur, backend):
    for name in ("closed/secret", "closed/open/f", "extra/f", "extra/kept/f"):
        (mur.project / name).parent.mkdir(parents=True, exist_ok=True)
        (mur.project / name).write_text("x")
    closed, extra = mur.project / "closed", mur.project / "extra"
    mounts = Closed(closed), ReadOnly(closed / "open"), ReadOnly(extra / "kept"), Writable(extra)
    async with sandboxes(mur, backend) as make, make.open(mounts=mounts) as sandbox:
        assert await run(sandbox, f"cat {closed}/open/f; echo >> {extra}/f; mkdir sub; echo 1 > ~/.f") == (
            0,
            "x",
        )
        assert (await run(sandbox, f"cat {closed}/secret"))[0] == 1
        assert (await run(sandbox, f"echo >> {extra}/kept/f"))[0] == 1
        with pytest.raises(Refusal):
            await read(sandbox, f"{closed}/secret")
        narrow = sandbox.narrowed(Capabilities.model_validate({"filesystem": {"read_only": True}}))
        assert await run(narrow, "ls; cat ~/.f; echo 2 > $TMPDIR/f") == (0, "sub\n1\n")
        assert await run(sandbox, "cat $TMPDIR/f") == (0, "2\n")
        assert (await run(narrow, "touch sub/new"))[0] == 1
        with pytest.raises(Refusal):
            await write(narrow, "sub/new", b"")
        await write(sandbox, "sub/new", b"")


@needs_namespaces
async def test_one_jobs_commands_and_file_tools_share_a_sandbox(mur):
    port = free_port()
    async with sandboxes(mur, "namespaces") as make, make.open({}) as sandbox:
        await run(sandbox, f"{serving(port)}; echo 1 > /tmp/mine; ln -s /tmp/mine link; echo 2 > /dev/shm/f")
        assert await run(sandbox, f"head -1 </dev/tcp/127.0.0.1/{port}; cat /dev/shm/f") == (0, "hello\n2\n")
        assert await run(sandbox, "kill $(cat pid)") == (0, "")
        assert await read(sandbox, "link") == b"1\n"
        await write(sandbox, "/tmp/tool/f", b"3")
        assert await run(sandbox, "cat /tmp/tool/f") == (0, "3")
        with pytest.raises(Refusal):
            await write(sandbox, "/etc/new", b"")
    assert set(sandbox.aftermath.tmp_files) == {"/tmp/mine", "/tmp/tool/f"}
    assert Path(sandbox.aftermath.tmp_files["/tmp/tool/f"]).read_text() == "3"
    assert not Path("/tmp/tool").exists()


@needs_namespaces
async def test_views_show_a_copy_and_overlays_at_the_projects_path(mur):
    top, copy, upper = mur.project, mur.home / "copy", mur.home / "layers/upper"
    for folder in (top / "modules", copy / "modules", copy / "only", upper):
        folder.mkdir(parents=True)
    for path in (top / "f", copy / "f", top / "modules/m"):
        path.write_text(path.parent.name)
    views = (Bind(top, copy), Overlay(top / "modules", top / "modules", upper))
    async with sandboxes(mur, "namespaces") as make:
        async with make.open(work=top, mounts=views) as first, make.open(work=top, mounts=views) as second:
            assert await run(first, "cat f modules/m; echo 1 > f; echo 2 > modules/m") == (0, "copymodules")
            assert await run(second, "cat f modules/m") == (0, "1\n2\n")
            assert await read(second, "modules/m") == b"2\n"
            assert (second.on_host(top) / "modules/m").read_text() == "2\n"
        async with make.open(work=top / "only", mounts=(ReadOnly(top), *views)) as later:
            assert await run(later, "pwd; cat ../modules/m; touch new") == (0, f"{top}/only\n2\n")
            assert (await run(later, "touch ../modules/new"))[0] == 1
    assert (top / "f").read_text() == "project"
    assert (top / "modules/m").read_text() == "modules"
    assert (upper / "m").read_text() == "2\n"


async def test_landlock_refuses_what_needs_namespaces(mur):
    async with sandboxes(mur, "landlock") as make:
        assert not await make.host.can_remap()
        with pytest.raises(MurError, match=r"E-CAP-003.*ports: private needs namespaces.*host.sandbox"):
            await make.host.admit(
                Capabilities.model_validate(OPEN), starts_processes=True, private_loopback=True
            )
        for fields in ({"mounts": (Bind(mur.project, mur.home),)}, {"loopback": "key"}):
            with pytest.raises(MurError, match="needs namespaces"):
                async with make.open(**fields):
                    pass


@needs_namespaces
async def test_a_loopback_is_shared_by_key_and_published_to_the_host(mur):
    port, listed = free_port(), {"network": {"allow": ["listed.invalid"]}}
    fetch = f"head -1 </dev/tcp/127.0.0.1/{port}"
    ask_proxy = "exec 3<>/dev/tcp/127.0.0.1/{}; "
    ask_proxy += "printf 'CONNECT other.invalid:443 HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n' >&3; head -c12 <&3"
    async with (
        sandboxes(mur, "namespaces") as make,
        make.open(listed, loopback="a") as service,
        make.open({}, loopback="a") as follower,
        make.open(loopback="b") as stranger,
    ):
        await run(service, serving(port))
        assert await run(follower, fetch) == (0, "hello\n")
        assert (await run(stranger, fetch))[0] == 1
        url = await service.publish(port)
        async with await anyio.connect_tcp("127.0.0.1", int(url.rpartition(":")[2])) as stream:
            assert await stream.receive() == b"hello\n"
        proxy_port = (await run(service, "echo -n ${http_proxy##*:}"))[1]
        assert await run(service, ask_proxy.format(proxy_port)) == (0, "HTTP/1.1 403")
        assert "HTTP" not in (await run(follower, ask_proxy.format(proxy_port)))[1]
    assert service.aftermath.denied_hosts == ("other.invalid:443",)


@pytest.mark.needs("cgroup")
async def test_a_command_still_starts_in_a_job_that_is_out_of_processes(mur, backend):
    async with (
        sandboxes(mur, backend) as make,
        make.open(OPEN | {"resources": {"cgroup_pids_max": 10}}) as sandbox,
    ):
        await run(sandbox, "for n in {1..9}; do sleep 600 & done")
        assert await run(sandbox, "echo room for one") == (0, "room for one\n")


@needs_namespaces
async def test_a_guard_keeps_hooks_and_config_from_the_repository_while_git_works(mur):
    git, private = mur.repository({"f": ""}) / ".git", mur.home / "private"
    before = (git / "config").read_bytes()
    work = (
        "git remote add origin ../none && git config core.pager planted && git branch -m renamed && "
        "echo planted > .git/hooks/pre-commit && git gc -q && git config core.pager"
    )
    async with sandboxes(mur, "namespaces") as make:
        async with make.open(work=mur.project, mounts=(GitGuard(git, private),)) as sandbox:
            assert await run(sandbox, work) == (0, "planted\n")
            assert (await run(sandbox, "touch new; mv new .git/config || mv .git/hooks moved"))[0] == 1
            assert (git / "config").read_bytes() == before == Path(f"{private}.before").read_bytes()
            assert not (git / "hooks/pre-commit").exists()
        assert "origin" in (private / ".config").read_text()
        async with make.open(work=mur.project) as unguarded:
            await run(unguarded, "echo planted > .git/hooks/pre-commit")
        assert (git / "hooks/pre-commit").exists()
