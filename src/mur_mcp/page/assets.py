"""The page's files: as they are for a browser, and joined into the one document that an MCP App must be."""

import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The modules import and export in these forms alone.
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./([\w-]+\.js)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function|function|class|const) (\w+))", re.MULTILINE)
_STYLE_SHEET = re.compile(r'<link rel="stylesheet" href="([\w-]+\.css)">')
_BROWSER_ONLY = re.compile(r'<link rel="icon"[^>]*>|<script [^>]*></script>')


@cache
def files() -> dict[str, tuple[str, str]]:
    """Each file's text and media type, by its name."""
    served = (file for file in _FOLDER.iterdir() if file.suffix in _TYPES)
    return {file.name: (file.read_text("utf-8"), _TYPES[file.suffix]) for file in served}


@cache
def single_document() -> str:
    """A host allows an app inline scripts and styles, and no others."""
    page = _BROWSER_ONLY.sub("", files()["index.html"][0])
    page = _STYLE_SHEET.sub(lambda link: f"<style>{files()[link[1]][0]}</style>", page)
    return page.replace("</body>", f'<script type="module">{_joined("in-host.js")}</script></body>')


def _joined(entry: str) -> str:
    imports: dict[str, list[str]] = {}
    waiting = [entry]
    while waiting:
        if (name := waiting.pop()) not in imports:
            imports[name] = [found[2] for found in _IMPORT.finditer(files()[name][0])]
            waiting += imports[name]
    return "const modules = {};\n" + "".join(map(_in_own_scope, TopologicalSorter(imports).static_order()))


def _in_own_scope(name: str) -> str:
    source = files()[name][0]
    exported = ", ".join(found[2] for found in _EXPORT.finditer(source))
    body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
    return f'{{\n{body}modules["{name}"] = {{ {exported} }};\n}}\n'
