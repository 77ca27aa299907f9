"""A job on a terminal reads as a person would see it, and answers what is typed."""

import sys

from tests.support.mur import files_holding, until

PYTHON = f"{sys.executable} -IS"
MENU = """
import curses
def main(screen):
    chosen = 0
    while True:
        screen.erase()
        for row, name in enumerate(("apple", "pear")):
            screen.addstr(row + 1, 4, ("> " if row == chosen else "  ") + name)
        if (key := screen.getch()) == 10:
            return chosen
        chosen += key == curses.KEY_DOWN
print("chose", curses.wrapper(main))
"""
SEEN = {
    r"printf 'one\ntwo\n\e[2A\e[Kfirst\n\n10%%\r100%%\n'": "first\ntwo\n100%\n",
    r"printf 'ab\e[6n'; IFS=[ read -rsd R _ at; echo; echo $at": "ab\n1;3\n",
    r"printf 'a\e[?1049hhidden\e[?1049lb\e[>4;2m\e[?4m\e[<u\eP+q\e\\\e]0;t\a\e[38:5:1mc\n'": "abc\n",
    "echo '⚠️ 漢字 after'": "⚠ 漢字 after\n",
    "printf %0300d 0": "0" * 300,
}


def on_terminal(line):
    return {"description": line, "terminal": True}


def typist(server, run_id):
    def type_in(message):
        return server.call("mur_job_resume", run_id=run_id, job=0, message=message, wait_seconds=30)["answer"]

    return type_in


def test_the_log_is_what_a_person_would_see(server):
    # Without the echo turned off first, the terminal's answer would show, as on any terminal.
    lines = [f"stty -echo; {line}" for line in SEEN]
    status = server.run(*map(on_terminal, lines))
    assert [server.output(status["run_id"], job=number) for number in range(len(SEEN))] == [*SEEN.values()]
    flood = server.job(on_terminal("seq 100000"))
    with open(f"{flood['folder']}/out/result.txt") as log:
        assert log.read() == "".join(f"{number}\n" for number in range(1, 100001))


def test_a_line_gets_its_answer_and_control_keys_work(server):
    run_id = server.start(on_terminal(f"{PYTHON} -q"))
    server.output(run_id, grep=">>>", wait_seconds=30)
    type_in = typist(server, run_id)
    assert type_in("import time; time.sleep(1.2); 6 * 7").endswith("6 * 7\n42\n>>> ")
    server.call("mur_job_resume", run_id=run_id, job=0, message="print(5 * 5); time.sleep(600)")
    server.output(run_id, grep="25", wait_seconds=30)
    assert type_in("\x03").endswith("KeyboardInterrupt\n>>> ")
    assert type_in("") == ">>>\n>>> "
    type_in("1")
    type_in("^D")
    assert "state: done" in server.text
    assert "nothing was" in server.error("mur_job_resume", run_id=run_id, job=0, message="1")
    assert server.wait(run_id)["state"] == "done"


def test_a_full_screen_program_is_driven_by_keys(server, mur):
    (mur.project / "menu.py").write_text(MENU)
    run_id = server.start(on_terminal(f"{PYTHON} menu.py"), cwd=mur.project)
    until(lambda: "> apple" in server.output(run_id))
    type_in = typist(server, run_id)
    assert type_in("\x1b[B") == "\n      apple\n    > pear"
    type_in("")
    assert server.wait(run_id)["jobs"][0]["output"] == "chose 1\n"


def test_a_password_is_stored_nowhere(server, mur):
    line = "read -p 'user: ' user; read -sp 'password: ' word; echo; echo $user ${#word} $word"
    run_id = server.start(on_terminal(line))
    server.output(run_id, grep="user:", wait_seconds=30)
    assert typist(server, run_id)("ada-canary\nhunter2-canary").endswith("ada-canary 14 ********\n")
    server.wait(run_id)
    assert files_holding(mur.home, "ada-canary")
    assert not files_holding(mur.home, "hunter2")
