"""Finds a dialect that a server speaks, and asks it for completions."""

import bisect
import contextlib
from dataclasses import replace
from typing import Any

from jaxref.corpus.encoder import Encoder
from jaxref.diagnosis.servers.connection import Connection, Refusal
from jaxref.diagnosis.servers.dialects import DIALECTS, Dialect, Fields, Request
from jaxref.diagnosis.servers.prompts import ids_of_chat, ids_of_text
from jaxref.diagnosis.servers.replies import Reply, read_reply
from jaxref.errors import InputError

ABSENT, BUSY = (404, 405, 501), (408, 429, 502, 503, 504)
ON_LLAMA_CPP = ("llamacpp", "ollama", "llama-cpp-python")


class Server:
    """A URL that ends in an API's own path is the only one asked. Any other is the root of the usual paths.

    `kind` is what the server calls itself, once that is known.
    """

    def __init__(self, connection: Connection, encoder: Encoder, model: str | None) -> None:
        self._connection, self._encoder, self._model = connection, encoder, model
        self.kind: str | None = None
        self._listed: int | None = None  # the most log-probabilities that it gives, once it has answered
        endings = [each.path.removeprefix("/v1") for each in DIALECTS]
        ending = max(filter(connection.path.endswith, endings), key=len, default=None)
        self._root = None if ending else connection.path.removesuffix("/v1")
        self._dialects = [each for each, own in zip(DIALECTS, endings, strict=True) if ending in (None, own)]
        if self._root is not None:
            self._identify(self._root)
        # A text is the more exact prompt, so that messages come last.
        self._dialects.sort(key=lambda each: (each.takes == "messages", self.kind not in each.servers))

    def _identify(self, root: str) -> None:
        try:
            listed = self._connection.ask(root + "/v1/models")["data"]
            names, owners = [str(each["id"]) for each in listed], [*map(_kind_that_lists, listed)]
        except (Refusal, LookupError, TypeError, AttributeError):
            return
        self.kind = next(iter(owners), None)
        if not any(self.kind in each.servers for each in DIALECTS):
            with contextlib.suppress(InputError):  # Ollama's owners are the models' publishers
                self.kind = "ollama" if list(self._connection.ask(root + "/api/version")) == ["version"] else self.kind
        if self.kind == "mlx-lm" and self._model is None:  # it lists all that it could load, and has a default
            return
        if self._model is None and len(names) > 1:
            offered = self._connection.quoted(", ".join(names))
            raise InputError(f"the server has several models: choose with --served-model among {offered}")
        self._model = self._model or next(iter(names), None)

    @property
    def dialect(self) -> Dialect:
        return self._dialects[0]

    def complete(self, request: Request) -> tuple[list[int], Reply]:
        """With the ids that the server should have made of the prompt."""
        body = self._negotiated(request) if self._listed is None else self._ask(self.dialect, request, self._listed)
        reply = read_reply(body)
        if reply.kind == "ollama" and self.dialect.path.startswith("/v1") and self.dialect.takes != "messages":
            raise InputError("Ollama wraps a prompt at this address in its template: give --server its root instead")
        if reply.kind and reply.kind != self.kind:
            self.kind = reply.kind
            own = [each for each in DIALECTS if each.path == self.dialect.path and self.kind in each.servers]
            # Its own dialect gets more from it than the one which it has just put up with.
            if own and own != self._dialects:
                self._dialects = own
                return self.complete(request)
        if self.dialect.takes == "ids":
            return request.prompt, reply
        return self._expected(self.dialect, request), self._with_rendering(self.dialect, request, reply)

    def _negotiated(self, request: Request) -> Any:
        """The first reply. Log-probabilities are given up only if no dialect gets any."""
        refusals = list[Refusal]()

        def answer(dialect: Dialect, asked: Request, listed: int) -> Any:
            try:
                return self._ask(dialect, asked, listed)
            except Refusal as refusal:
                if refusal.status in BUSY:
                    raise
                refusals.append(refusal)
                return None

        def most_listed(dialect: Dialect) -> int:
            def refused(listed: int) -> bool:
                return answer(dialect, replace(request, count=1, echo=False), listed) is None

            return 0 if refused(1) else 1 + bisect.bisect(range(2, request.listed + 1), False, key=refused)

        for dialect, listed in [(each, listed) for listed in (request.listed, 0) for each in self._dialects]:
            if dialect.takes != "ids" and refusals and not self._can_write(dialect):
                continue
            body = answer(dialect, request, listed)
            if body is None and listed and refusals[-1].status not in ABSENT and (listed := most_listed(dialect)):
                body = answer(dialect, request, listed) or answer(dialect, replace(request, echo=False), listed)
            if body is not None:
                self._dialects, self._listed = [dialect], listed
                return body
        raise next((each for each in refusals if each.status not in ABSENT), refusals[0])

    def _can_write(self, dialect: Dialect) -> bool:
        encoder = self._encoder
        return bool(encoder.optional_tokenizer and (dialect.takes == "text" or encoder.optional_chat))

    def _ask(self, dialect: Dialect, request: Request, listed: int, **more: Any) -> Any:
        fields = dialect.fields(replace(request, listed=listed)) | self._prompt(dialect, request) | more
        fields |= {"echo": True} if request.echo and dialect.echoes and listed else {}
        path = self._connection.path if self._root is None else self._root + dialect.path
        return self._connection.ask(path, fields | self._name())

    def _name(self) -> Fields:
        return {"model": self._model} if self._model else {}

    def _prompt(self, dialect: Dialect, request: Request) -> Fields:
        if dialect.takes == "ids":
            return {"prompt": request.prompt}
        # The server adds its own BOS.
        text = self._encoder.tokenizer.decode(request.prompt[request.prompt[0] == self._encoder.bos :])
        return {"prompt": text} if dialect.takes == "text" else {"messages": [{"role": "user", "content": text}]}

    def _expected(self, dialect: Dialect, request: Request) -> list[int]:
        sent = self._prompt(dialect, request)
        return ids_of_chat(self._encoder, sent) if "messages" in sent else ids_of_text(self._encoder, sent["prompt"])

    def _with_rendering(self, dialect: Dialect, request: Request, reply: Reply) -> Reply:
        """Some servers show what their template wrote only if they are asked for that alone."""
        with contextlib.suppress(Refusal, LookupError, TypeError):
            if dialect.takes == "messages" and self.kind == "llamacpp" and self._root is not None:
                shown = self._connection.ask(
                    self._root + "/apply-template", self._prompt(dialect, request) | self._name()
                )
                return replace(reply, prompt_text=str(shown["prompt"]))
            if dialect.path == "/api/chat":
                shown = self._ask(dialect, replace(request, count=1), 0, _debug_render_only=True)
                return replace(reply, prompt_text=str(shown["_debug_info"]["rendered_template"]))
        return reply

    def chat(self, prompt: list[int]) -> tuple[list[int], Reply] | None:
        """As `complete`, for one token after a message. None if that is not on offer, or is all that is."""
        offered = [each for each in DIALECTS if each.takes == "messages"]
        dialect = next((each for each in offered if self.kind in each.servers), offered[-1])
        if self._root is None or self.dialect.takes == "messages":
            return None
        with contextlib.suppress(InputError):
            if self._can_write(dialect):
                reply = read_reply(self._ask(dialect, request := Request(prompt, 1), 0))
                return self._expected(dialect, request), self._with_rendering(dialect, request, reply)
        return None

    def tokenise(self, text: str) -> list[int] | None:
        """The server's own ids for a text, if it will say."""
        if self._root is None:
            return None
        path, fields = "/tokenize", dict[str, Any](prompt=text)
        if self.kind == "llamacpp":
            fields = {"content": text, "add_special": True}
        elif self.kind == "llama-cpp-python":
            path, fields = "/extras/tokenize", {"input": text}
        try:
            reply = self._connection.ask(self._root + path, fields | self._name())
        except Refusal:
            return None
        tokens = reply.get("tokens") if isinstance(reply, dict) else None
        usable = isinstance(tokens, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in tokens)
        return tokens if usable else None


def _kind_that_lists(model: Any) -> str:
    """Most servers name themselves as a model's owner."""
    owner = model.get("owned_by")
    if "status" in model and owner != "llamacpp":
        return "transformers"
    return "llama-cpp-python" if owner == "me" else "mlx-lm" if owner is None and "created" in model else str(owner)
