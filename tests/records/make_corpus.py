"""Writes logs/ anew, by running real tools on small broken projects: `python make_corpus.py [NAME ...]`.

These must be on PATH: pytest (with xdist), tox, jest, vitest, tsc, npm, pnpm, concurrently, cargo, go, gcc,
make, cmake and mvn (with Debian's plugins). Each suite has a test that passes and logs DECOY errors.
"""

# ruff: noqa: E501

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

NOISE = "\\n".join(
    [
        "ERROR: DECOY connection refused",
        "ValueError: DECOY bad input",
        "error: DECOY retrying",
        "[ERROR] DECOY in worker",
        "fatal: DECOY not a repository",
    ]
)


def package(name, test):
    return json.dumps({"name": name, "version": "1.0.0", "scripts": {"test": test}})


def node_project(test, files):
    workspace = {"pnpm-workspace.yaml": "packages: [app]\n", "app/package.json": package("app", test)}
    return {"package.json": package("root", f"cd app && {test}"), **workspace, **files}


def plugin(name):
    version = max(os.listdir(f"/usr/share/maven-repo/org/apache/maven/plugins/maven-{name}-plugin"))
    return f"<plugin><artifactId>maven-{name}-plugin</artifactId><version>{version}</version></plugin>"


def maven_project(body):
    junit = "<groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>"
    pom = f"""<project><modelVersion>4.0.0</modelVersion><groupId>x</groupId><artifactId>dates</artifactId>
<version>1</version><dependencies><dependency>{junit}</dependency></dependencies><properties>
<maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target></properties>
<build><plugins>{"".join(map(plugin, ("resources", "compiler", "surefire")))}</plugins></build></project>"""
    test = f"""import org.junit.*;
public class DatesTest {{
  @Test public void aLogs() {{ System.out.println("{NOISE}"); new RuntimeException("DECOY").printStackTrace(); }}
  @Test public void addsADay() {{ {body} }}
}}"""
    return {"pom.xml": pom, "src/test/java/DatesTest.java": test}


PYTHON = {
    "test_dates.py": f"""import logging, unittest
class Dates(unittest.TestCase):
    def test_a_logs(self):
        print("{NOISE}", flush=True)
        try:
            raise KeyError("DECOY")
        except KeyError:
            logging.exception("DECOY handled")
    def test_adds_a_day(self):
        self.assertEqual(2 + 3, 4)
""",
    "Makefile": "test:\n\tpytest -s\n",
    "tox.ini": "[testenv]\nskip_install = true\nallowlist_externals = pytest\ncommands = pytest -s\n",
}
PYTHON_TYPO = {"dates.py": "def add(day:\n", "test_dates.py": "import dates\n"}
SUITE = f"""test('logs', () => {{ console.error("{NOISE}"); console.error(new Error('DECOY')); }});
test('adds a day', () => {{ expect(2 + 3).toBe(4); }});
"""
JEST = node_project("jest", {"app/dates.test.js": SUITE})
VITEST = node_project("vitest run --globals", {"app/dates.test.js": SUITE})
TSC = node_project("tsc --noEmit dates.ts", {"app/dates.ts": "const day: number = 'one';\n"})
CRATE = {"Cargo.toml": '[package]\nname = "dates"\nversion = "0.1.0"\nedition = "2021"\n'}
RUST_TESTS = f"""#[test] fn a_logs() {{ eprintln!("{NOISE}"); }}
#[test] #[should_panic] fn a_panics() {{ panic!("DECOY"); }}
#[test] fn adds_a_day() {{ assert_eq!(2 + 3, 4); }}
"""
MODULE = {"go.mod": "module dates\n\ngo 1.19\n"}
GO_TESTS = f"""package dates
import ("fmt"; "testing")
func TestALogs(t *testing.T) {{ fmt.Println("{NOISE}"); t.Log("DECOY logged") }}
func TestAdd(t *testing.T) {{ %s }}
"""
GO_FAILS = MODULE | {"dates_test.go": GO_TESTS % 't.Errorf("got 5, want 4")'}
C = {
    "dates.c": "int main(void) { return offset; }\n",
    "Makefile": f"all:\n\t-@printf '{NOISE}\\n'; exit 1\n\tgcc dates.c\n",
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(dates C)\nadd_executable(dates dates.c)\n",
    "setup.py": "from setuptools import *\nsetup(name='dates', ext_modules=[Extension('dates', ['dates.c'])])\n",
}
MVN = "cp -rL /usr/share/maven-repo .m2 2>/dev/null; mvn -o -Dmaven.repo.local=.m2 test"

CASES = {
    "pytest": (PYTHON, "pytest"),
    "pytest-live": (PYTHON, "pytest -s -o log_cli=true --color=yes"),
    "pytest-brief": (PYTHON, "COLUMNS=120 pytest -qs --tb=no"),
    "pytest-xdist": (PYTHON, "pytest -n 2 -rA"),
    "pytest-make": (PYTHON, "make test"),
    "pytest-tox": (PYTHON, "tox -e py"),
    "pytest-concurrently": (PYTHON, "concurrently 'pytest -s' 'echo up'"),
    "pytest-typo": (PYTHON_TYPO, "pytest"),
    "unittest": (PYTHON, "python -m unittest"),
    "unittest-typo": (PYTHON_TYPO, "python -m unittest"),
    "python": (PYTHON, "python -m unittest -k a_logs; python -c 'import datez'"),
    "jest": (JEST, "cd app && jest"),
    "jest-npm": (JEST, "FORCE_COLOR=1 npm test"),
    "jest-pnpm": (JEST, "pnpm -r --stream test"),
    "jest-typo": (JEST | {"app/dates.test.js": "require('./datez');\n"}, "npm test"),
    "vitest": (VITEST, "cd app && vitest run --globals"),
    "vitest-npm": (VITEST, "FORCE_COLOR=1 npm test"),
    "vitest-pnpm": (VITEST, "pnpm -r --stream test"),
    "node-npm": (
        node_project("node dates.js", {"app/dates.js": f'console.log("{NOISE}"); day;'}),
        "npm test",
    ),
    "tsc": (TSC, "cd app && tsc --noEmit --pretty dates.ts"),
    "tsc-npm": (TSC, "npm test"),
    "tsc-pnpm": (TSC, "pnpm -r --stream test"),
    "tsc-concurrently": (TSC, "concurrently -n types,web 'npm test' 'echo up'"),
    "cargo": (CRATE | {"src/main.rs": 'fn main() { let _day: u8 = "one"; }\n'}, "cargo build"),
    "cargo-test": (CRATE | {"src/lib.rs": RUST_TESTS}, "cargo test"),
    "cargo-live": (CRATE | {"src/lib.rs": RUST_TESTS}, "cargo test -- --nocapture --test-threads=1"),
    "cargo-make": (CRATE | {"src/lib.rs": RUST_TESTS, "Makefile": "test:\n\tcargo test\n"}, "make"),
    "go": (GO_FAILS, "go test ./..."),
    "go-verbose": (GO_FAILS, "go test -v ./..."),
    "go-make": (GO_FAILS | {"Makefile": "test:\n\tgo test -v ./...\n"}, "make"),
    "go-panic": (MODULE | {"dates_test.go": GO_TESTS % "var days []int; t.Log(days[1])"}, "go test ./..."),
    "go-build": (MODULE | {"main.go": "package main\nfunc main() { offset++ }\n"}, "go build"),
    "gcc": (C, "gcc dates.c"),
    "gcc-make": (C, "make"),
    "gcc-cmake": (C, "cmake -B build -G Ninja && cmake --build build"),
    "gcc-pip": (C, "python -m pip wheel --isolated --no-index --no-build-isolation ."),
    "ld-make": (C | {"dates.c": "int add(void);\nint main(void) { return add(); }\n"}, "make"),
    "make": ({"Makefile": f"all: logs dates.o\nlogs:\n\t@printf '{NOISE}\\n'\n"}, "make"),
    "make-command": ({"Makefile": f"all:\n\t@printf '{NOISE}\\n'\n\tpytset\n"}, "make"),
    "maven": (lambda: maven_project("Assert.assertEquals(4, 2 + 3);"), MVN),
    "maven-compile": (lambda: maven_project("offset++;"), MVN),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        files, command = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            for path, text in (files() if callable(files) else files).items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_text(text)
            done = subprocess.run(["bash", "-c", f"exec 2>&1; {command}"], cwd=folder, stdout=subprocess.PIPE)
        assert done.returncode, name
        log = done.stdout.replace(folder.encode(), b"/project")
        # So that no log names the machine that made it.
        tools = Path(sys.prefix).parent
        log = re.sub(rb"(\.\./)+" + re.escape(tools.name.encode()), b"/tools", log)
        for place in (str(tools), sys.base_prefix, str(Path.home())):
            log = log.replace(place.encode(), b"/tools")
        Path(__file__).with_name("logs").joinpath(f"{name}.log").write_bytes(log)
