"""Making `pytest | tail` fail when pytest does, with all else left as bash has it."""

import os
import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_VIEWER = re.compile(
    rb"(\S*/)?((cat|head|tail|tee|less|more|nl|tac|fold|column|ts|pv)(\s|$)|cut -c|sed -n \W?[\d,$]+p\W?$)"
)
# The grammar nests these in other ways than bash does, so only their parts are looked at.
_FLATTENED = ("list", "pipeline", "redirected_statement", "heredoc_redirect", "negated_command")
# Python, Node and Rust ignore SIGPIPE, and exit with 1, 120 or 101 when a write fails. That is no failure if
# there was more to read once `head` had ended, which leaves a mark. The wait is bounded for `tail -f`'s sake.
_AFTER_HEAD = b' && { if read -rd "" -n1 -t1 || [ $? -gt 128 ]; then : >%s; fi; } 2>/dev/null; }'
_VERDICT = (
    b'; (set -- $? "${PIPESTATUS[@]: -%d}"; own=$1 cut=; shift; [ -e %s ] && cut=1 && rm -f %s; '
    b"for code; do case $code:$cut in 0:*|141:*|1:1|101:1|120:1) ;; *) exit $code;; esac; done; "
    b"exit $own) 2>/dev/null; }"
)


def with_true_status(line: str) -> str:
    """The line, ending with the status of the command whose output its last pipeline only shows."""
    text = line.encode(errors="surrogatepass")
    # The grammar fails on `<<EOF 2>&1 |`, so it is shown the line without that redirection.
    root = Parser(_BASH).parse(re.sub(rb"(<<.* )2>&1(?= *\|)", rb"\1    ", text)).root_node
    stages = [] if root.has_error else _last_pipeline(root)
    shown = len(stages)
    while shown > 1 and _VIEWER.match(stages[shown - 1][0].text or b""):
        shown -= 1
    if shown == len(stages):
        return line
    mark = b'"$TMPDIR"/.cut-' + os.urandom(6).hex().encode()
    additions = [(stages[0][0].start_byte, b"{ ")]
    for stage in stages[shown:]:
        if re.match(rb"(\S*/)?head", stage[0].text or b""):
            additions += [(stage[0].start_byte, b"{ "), (stage[-1].end_byte, _AFTER_HEAD % mark)]
    additions.append((stages[-1][-1].end_byte, _VERDICT % (len(stages) - shown + 1, mark, mark)))
    for at, words in reversed(additions):
        text = text[:at] + words + text[at:]
    return text.decode(errors="surrogatepass")


def _last_pipeline(block: Node) -> list[list[Node]]:
    """Its stages, each a command and its redirections. None if it is negated or runs in the background."""
    statements = [node for node in block.children if node.type not in ("comment", ";", ")", "}")]
    stages: list[list[Node]] = [[]]
    pending = statements[-1:]
    while pending:
        if (node := pending.pop()).type in _FLATTENED:
            pending += reversed(node.children)
        elif node.type in ("&&", "||"):
            stages = [[]]
        elif node.type in ("|", "|&"):
            stages.append([])
        elif node.type not in ("comment", "heredoc_body", "heredoc_end"):
            stages[-1].append(node)
    if not all(stages) or stages[0][0].type in ("!", "&"):
        return []
    is_group = len(stages) == 1 and stages[0][0].type in ("subshell", "compound_statement")
    return _last_pipeline(stages[0][0]) if is_group else stages
