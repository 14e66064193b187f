"""A process that renders one chat template, a line of JSON for each line of JSON. It imports nothing of jaxref.

jinja2's sandbox keeps a template from Python, but not from looping or from filling memory. Only a process can be
stopped in the middle of such work, so this one runs under the system's limits.
"""

import datetime
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """Some templates put {% generation %} around the assistant's words. It prints `generation_edge` at both ends."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edges = [jinja2.nodes.Output([jinja2.nodes.Name("generation_edge", "load")]) for _ in range(2)]
        return jinja2.nodes.Scope([edges[0], *body, edges[1]]).set_lineno(line)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def rendered(template: jinja2.Template, request: dict[str, Any]) -> str:
    now = datetime.datetime.fromisoformat(request["now"])
    pieces, size = [], 0
    for piece in template.generate(request["variables"] | {"strftime_now": lambda format: now.strftime(format)}):
        pieces.append(piece)
        if (size := size + len(piece)) > request["longest"]:
            raise OverflowError(f"it writes more than {request['longest']} characters")
    return "".join(pieces)


def serve(seconds: float, memory: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory if most < 0 else min(memory, most), most))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = tojson, raise_exception
    source, template = json.loads(sys.stdin.readline()), None
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # counts only this process's own work, and then ends it
        try:
            template = template or environment.from_string(source)
            reply = {"text": rendered(template, json.loads(line))}
        except MemoryError:
            reply = {"error": f"it needs more than {memory >> 20} MiB"}
        except Exception as error:  # a template is a program, and fails in as many ways
            reply = {"refusal" if type(error) is jinja2.TemplateError else "error": str(error)[:300]}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]), int(sys.argv[2]))
