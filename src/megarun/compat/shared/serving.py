"""What the replacements that listen on a port share."""

import os

from megarun.server.settings import Login


def api_login() -> Login:
    """The originals have no flag for a key, so it comes from the variable of `megarun serve`."""
    return Login(os.environ.get("MEGARUN_API_KEY"))
