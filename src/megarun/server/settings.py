"""Where a server listens, whom it lets in, and what it calls its model."""

import base64
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarun.errors import OptionError, refuse_unknown
from megarun.fields import integer, number
from megarun.urls import Url, as_path


@dataclass(frozen=True, repr=False)
class Login:
    """A key, or a user name with a password, or both. With neither, anybody may enter."""

    api_key: str | None = None
    username: str | None = None
    password: str | None = None

    def __post_init__(self) -> None:
        # An unset shell variable must not open the server.
        for name, value in vars(self).items():
            if value is not None and not value.strip():
                raise OptionError(f"{name} is empty")
        if (self.username is None) != (self.password is None):
            raise OptionError("username and password go together; there is no default for either")

    @property
    def is_open(self) -> bool:
        return self.api_key is None and self.password is None

    def accepts(self, authorization: bytes) -> bool:
        """A browser can only ask for a password, so the key also works as one, with any name."""
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                pair = base64.b64decode(secret)
            except ValueError:
                return self.is_open
            if self.password and _matches(pair, f"{self.username}:{self.password}"):
                return True
            secret = pair.partition(b":")[2]
        return self.is_open or (self.api_key is not None and _matches(secret, self.api_key))


def _matches(given: bytes, secret: str) -> bool:
    return secrets.compare_digest(given.strip(), secret.strip().encode(errors="surrogateescape"))


@dataclass(frozen=True)
class PageDefaults:
    """How the web page starts."""

    chat: bool = False  # open on the chat, not the playground
    system: str = ""
    # The rest shape NeMo's dialogue layout, which the page uses where there is no template.
    user: str = "User"
    assistant: str = "Assistant"
    # Each has name, key, type and default, and min and max (type int) or choices (type list).
    attributes: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """A port of 0 is any free one, and None is none."""

    host: str = "127.0.0.1"
    port: int | None = 8000
    grpc_port: int | None = None
    login: Login = field(default_factory=Login)
    page_port: int | None = None  # a second HTTP port, with a login of its own
    page_login: Login | None = None  # None: the same as `login`
    page: PageDefaults = field(default_factory=PageDefaults)
    allowed_hosts: Sequence[str] = ()  # other names of this server, such as a proxy's
    name: str = "model"
    version: int = 1  # of the Triton model
    max_queue: int = 4096  # sequences, running or waiting
    max_connections: int = 8192  # or fewer, if the process may not open so many files
    request_memory: int = 1024  # MiB
    stall_seconds: float = 30  # that a request may take to begin, or may pause in its body
    unread_seconds: float = 600  # that a client may go without reading its reply
    shutdown_seconds: float = 30
    split_reasoning: bool = True
    logprobs_mode: str = "raw_logprobs"  # or processed_logprobs: `sampled_logprobs` for everyone
    access_log: bool = True  # through the logger `megarun.access`
    allow_updates: str | os.PathLike[str] | None = None  # the folder that new weights may be in
    follow: str | os.PathLike[str] | None = None  # a run whose new saves are taken
    follow_seconds: float = 2  # between looks at it

    def __post_init__(self) -> None:
        for name in ("port", "grpc_port", "page_port"):
            integer(0, 65535)(name, getattr(self, name) or 0)
        integer(0)("version", self.version)
        integer(1)("max_queue", self.max_queue)
        integer(16)("max_connections", self.max_connections)
        integer(1)("request_memory", self.request_memory)
        for name in ("stall_seconds", "unread_seconds", "follow_seconds"):
            number(0.01, 86400)(name, getattr(self, name))
        if self.allow_updates and isinstance(as_path(self.allow_updates), Url):
            raise OptionError("allow_updates needs a local folder, and not a URL")
        for name in ("allow_updates", "follow"):
            folder = getattr(self, name)
            # An unset shell variable must not stand for the current folder.
            if folder is not None and not (folder and as_path(folder).expanduser().is_dir()):
                raise OptionError(f"{name} needs a folder, and {os.fspath(folder)!r} is not one")
        number(0, 86400)("shutdown_seconds", self.shutdown_seconds)
        refuse_unknown(
            "logprobs_mode", [self.logprobs_mode], ("raw_logprobs", "processed_logprobs")
        )
        if not self.name or not self.name.isprintable():
            raise OptionError(f"name must be printable text, not {self.name!r}")
        if not self.host:
            raise OptionError("host is empty; 0.0.0.0 listens on every address")
