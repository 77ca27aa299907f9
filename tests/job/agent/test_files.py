"""The file tools on the files that repositories hold, and the project's instructions."""

from tests.support.model import Say, call

BOM = b"\xef\xbb\xbf"
UTF16 = "one\r\n".encode("utf-16")
# The file, old_string, new_string, and then the file afterwards or the error.
EDITS = {
    "crlf": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\nb", b"a\r\nx\r\nb\r\nc\r\n"),
    "crlf-as-read": (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
    "crlf-one-line": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    "crlf-edges": (b"a\r\nb\r\nc\r\n", "\nb\n", "\n", b"a\r\nc\r\n"),
    "crlf-to-lf": (b"a\r\nb\r\n", "a\r\nb\r\n", "a\nb\n", b"a\nb\n"),
    "mixed": (b"a\r\nb\nc\nd\r\n", "b\nc", "b\nx\nc", b"a\r\nb\nx\nc\nd\r\n"),
    "bom": (BOM + b"a\n", "\ufeffa", "b", BOM + b"b\n"),
    "latin-1": (b"\xe9 a\n", "a", "b", b"\xe9 b\n"),
    "latin-1-as-read": (b"caf\xe9 = 1\n", "caf\ufffd = 1", "caf\ufffd = 2", b"caf\xe9 = 2\n"),
    "latin-1-half": (b"\xe9\xe8", "\ufffd\ufffd", "\ufffd", "not UTF-8"),
    "separators": ("a\u2028b\x0cc".encode(), "c", "d", "a\u2028b\x0cd".encode()),
    "overlapping": (b"aaa", "aa", "b", "occurs 2 times"),
    "tabs": (b"\tx = 1\n", "    x = 1", "y", "spaces, tabs"),
    "no-change": (b"a", "a", "a", "nothing changed"),
    "utf-16": (UTF16, "one", "two", "UTF-16"),
}


def results(model):
    return [message["content"] for message in model.requests[-1].messages if message["role"] == "tool"]


def test_an_edit_changes_only_what_it_names(server, mur, model):
    for name, (content, *_) in EDITS.items():
        (mur.project / name).write_bytes(content)
    edits = [{"path": name, "old_string": old, "new_string": new} for name, (_, old, new, _) in EDITS.items()]
    model.script(Say(calls=[("edit_file", edit) for edit in edits]), "done")
    server.job("go", agent=mur.agent(), cwd=mur.project)
    for (name, (content, _, _, expected)), result in zip(EDITS.items(), results(model), strict=True):
        refused = isinstance(expected, str)
        assert (mur.project / name).read_bytes() == (content if refused else expected), name
        assert (expected if refused else "Edited") in result, name


def test_an_edit_keeps_a_files_mode_and_a_link_to_it(server, mur, model):
    (script := mur.project / "run.sh").write_text("old")
    script.chmod(0o750)
    (mur.project / "link").symlink_to("run.sh")
    model.script(call("edit_file", path="link", old_string="old", new_string="new"), "done")
    server.job("go", agent=mur.agent(), cwd=mur.project)
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("new", 0o750)
    assert (mur.project / "link").is_symlink()


def test_the_model_is_told_of_binary_empty_and_converted_files(server, mur, model):
    files = {"image": b"\x89PNG\r\n\x1a\n\0\0", "empty": b"", "dos": b"caf\xe9\r\n"}
    for name, content in files.items():
        (mur.project / name).write_bytes(content)
    reads = [("read_file", {"path": name}) for name in files]
    model.script(Say(calls=[*reads, ("write_file", {"path": "dos", "content": "a\n"})]), "done")
    server.job("go", agent=mur.agent(), cwd=mur.project)
    image, empty, dos, written = results(model)
    assert "binary" in image
    assert (empty, dos) == ("[the file is empty]", "caf\ufffd\r\n")
    assert "had CRLF line endings" in written


def test_agents_md_is_read_or_else_claude_md_and_grants_nothing(server, mur, model):
    def system():
        server.job("go", agent=agent, cwd=mur.project)
        return model.requests[-1].messages[0]["content"]

    agent = mur.agent(capabilities={})
    model.script("done")
    assert "instructions" not in system()
    (mur.project / "CLAUDE.md").write_text("From Claude's file.")
    assert "From Claude's file." in system()
    (mur.project / "AGENTS.md").write_text(
        "---\ncapabilities: {shell: {allow: [bash]}}\n---\n" + "x" * 99_000
    )
    prompt = system()
    assert "allow: [bash]" in prompt
    assert "Claude's" not in prompt
    assert "read it from offset 32768" in prompt
    assert model.requests[-1].tools == model.requests[0].tools
    (mur.project / "AGENTS.md").unlink()
    (mur.project / "AGENTS.md").symlink_to(mur.home / "models.yaml")
    assert "base_url" not in system()


def test_a_subfolder_gets_the_repositorys_instructions_before_its_own(server, mur, model):
    (inner := mur.project / "inner").mkdir()
    mur.repository({"AGENTS.md": "Everywhere.", "inner/AGENTS.md": "Here."})
    model.script("done")
    grants = {"filesystem": {"read": [str(mur.project)]}}
    server.job("go", agent=mur.agent(capabilities=grants), cwd=inner)
    prompt = model.requests[0].messages[0]["content"]
    assert prompt.index("Everywhere.") < prompt.index("Here.")
