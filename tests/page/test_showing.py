"""What is shown is what is there, and can be found."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, fact, job_rows, log_lines
from tests.support.model import BILLED, call
from tests.support.mur import Gate, until

pytestmark = pytest.mark.page

# The least contrast of any span of a log with what lies behind it, as WCAG reckons it.
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha = 1) => {
    Object.assign(canvas, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
    const { data } = canvas.getImageData(0, 0, 1, 1);
    const [r, g, b] = [...data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...[...document.querySelectorAll(".log-line span span")].map((span) => {
    const { color, backgroundColor, opacity } = getComputedStyle(span);
    paint(getComputedStyle(span.closest(".log")).backgroundColor);
    const [behind, ink] = [paint(backgroundColor), paint(color, Number(opacity))];
    return Math.max(behind / ink, ink / behind);
  }));
}"""


def test_a_diff_hides_nothing_and_a_comparison_leaves_nothing_out(mur, server, page, visit):
    project = mur.repository({"code": "a\n", "script": "s\n", "old": "a file to rename\n", "was-file": "f\n"})
    everything = (
        r"printf 'evil()\rfine()\n\e[8mquiet\n' >> code; chmod +x script; mv old new; mkdir empty; "
        r"printf '\0\1\2' > data.bin; ln -sf code was-file; echo x > $'odd\xff\nname'"
    )
    many = "mkdir many; for n in $(seq 1000 1599); do echo $n > many/$n; done; echo last > zz"
    run_id = server.run(everything, many, cwd=project, isolation="copy")["run_id"]
    visit(f"runs/{run_id}/jobs/0?tab=changes")
    expect(page.locator("a.file .file-change")).to_contain_text(
        [
            "+2",
            "binary",
            "new folder",
            "renamed from old",
            "new file",
            "644 → 755",
            "was a file, now a link, leads to code",
        ]
    )
    hiding = page.locator(".log-line.added:has(.invisible)")
    expect(hiding).to_have_text([re.compile(r"^\+evil\(\).+fine\(\)$"), re.compile(r"^\+.+\[8mquiet$")])
    page.locator("a.file", has_text="odd").click()
    expect(page.locator(".log-line.added")).to_have_text(["+x"])
    visit(f"runs/{server.run('chmod u+s script', cwd=project)['run_id']}/jobs/0?tab=changes")
    expect(page.locator("a.file .file-change")).to_contain_text(["set-id bits or attributes changed"])
    page.set_viewport_size({"width": 400, "height": 800})
    visit(f"runs/{run_id}/compare")
    page.get_by_role("link", name="Last").click()

    def cells(path):
        return page.locator(f"tr:has(th code:text-is('{path}')) td")

    expect(cells("old")).to_have_text(["renamed to new", "–"])
    expect(cells("was-file")).to_contain_text(["now a link", "–"])
    page.get_by_role("link", name="zz").click()
    expect(page.get_by_role("region", name="Patch of job 1")).to_contain_text("+last")
    page.locator(".comparison").evaluate("table => table.scrollTo(9999, 0)")
    page.locator(".comparison").scroll_into_view_if_needed()
    expect(page.get_by_role("rowheader", name="Ended")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_each_attempt_has_its_own_turns_cost_and_time(mur, server, model, page, visit):
    model.install(mur, **BILLED)
    model.script(call("bash", command="sleep 1; exit 2"), "First answer.", "Second answer.")
    run_id = server.run("Go.", agent=mur.agent(capabilities={"shell": {"allow": ["bash"]}}))["run_id"]
    idle = 3
    time.sleep(idle)
    server.resume(run_id, job=0, message="Again.")
    visit(f"runs/{run_id}/jobs/0")
    expect(page.locator(".turn").last).to_contain_text("Second answer.")
    expect(fact(page, "Turns")).to_have_text("1")
    expect(fact(page, "Cost")).to_have_text("$0.11")
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.locator(".turn").last).to_contain_text("First answer.")
    expect(fact(page, "Turns")).to_have_text("2")
    expect(fact(page, "Cost")).to_have_text("$0.22")
    expect(page.locator(".call .trouble")).to_have_text("exit 2")
    expect(page.locator(".call").get_by_role("img")).to_have_accessible_name("failed")
    both = sum(seconds(each) for each in page.get_by_label("Attempts").locator(".sub").all())
    visit(f"runs/{run_id}")
    expect(job_rows(page).locator(".cost")).to_have_text("$0.33")
    assert seconds(job_rows(page).locator(".time")) == pytest.approx(both, abs=0.6)
    assert seconds(fact(page, "Time")) == pytest.approx(both, abs=0.6)
    assert both > 1


def seconds(element):
    number, unit = re.fullmatch(r"([\d.]+)(m?s)", element.text_content()).groups()
    return float(number) / (1000 if unit == "ms" else 1)


def test_a_dead_runs_time_and_changes(mur, server_process, page, visit):
    project = mur.repository({"value": "0\n"})
    run_id = server_process.start(
        "sleep 1; echo 1 > value; echo late; sleep 600", cwd=project, isolation="copy"
    )
    until(lambda: server_process.output(run_id))
    server_process.kill()
    visit(f"runs/{run_id}")
    expect(badge(page)).to_have_text("server gone")
    assert seconds(fact(page, "Time")) >= 1
    assert seconds(job_rows(page).locator(".time")) >= 1
    job_rows(page).click()
    button(page, "Apply…").click()
    button(page, "Apply").click()
    expect(page.locator(".notice")).to_contain_text("Applied to")
    expect(page.locator(".notice")).not_to_contain_text("it is running")
    assert (project / "value").read_text() == "1\n"


def test_searches_fold_case_reach_every_job_and_keep_up(mur, server, page, visit):
    gate = Gate(mur.project)
    server.run("true")
    run_id = server.start("true", f"echo ÉTÉ; {gate.command}; echo Été", cwd=mur.project)
    page.get_by_label("Find a run").fill("été;")
    expect(page.locator("a.run")).to_have_count(1)
    page.locator("a.run").click()
    page.get_by_label("Find a job").fill("été;")
    expect(job_rows(page)).to_have_count(1)
    job_rows(page).click()
    page.get_by_label("Search the output").fill("été")
    count = page.locator(".log").get_by_role("status")
    expect(count).to_have_text("1 of 1")
    gate.open()
    expect(count).to_have_text("1 of 2")
    run_id = server.run("yes filler | head -c 6M; echo needle; yes filler | head -c 20M")["run_id"]
    visit(f"runs/{run_id}/jobs/0?find=needle")
    expect(count).to_have_text("No match in what is kept")


def test_a_long_progress_bar_hides_nothing_and_every_colour_can_be_read(server, page, visit):
    bar = r"echo before; for n in $(seq 20000); do printf '\r%s of 20000' $n; done; echo"
    colours = (
        r"for n in $(seq 0 255); do printf '\e[38;5;%sm#\e[48;5;%sm#\e[m' $n $n; done; printf '\e[2;30m#\n'"
    )
    visit(f"runs/{server.run(f'{bar}; {colours}')['run_id']}/jobs/0")
    expect(log_lines(page)).to_have_text(["before", "20000 of 20000", "#" * 513])
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LEAST_CONTRAST) >= 4


def test_going_up_keeps_the_filter_and_the_scroll_position(server, page, visit):
    run_id = server.run("true", *(f"false {number}" for number in range(30)))["run_id"]
    visit(f"runs/{run_id}")
    page.get_by_role("link", name="30 failed").click()
    expect(job_rows(page)).to_have_count(30)
    job_rows(page).last.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    for go_up in (lambda: page.keyboard.press("u"), page.go_back):
        job_rows(page).last.click()
        expect(page.get_by_role("heading")).to_have_text("job 30")
        go_up()
        expect(job_rows(page)).to_have_count(30)
        assert page.evaluate("scrollY") == scrolled > 0
