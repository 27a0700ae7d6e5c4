"""Masks credentials in whatever is shown or stored: logs, errors, options and reports."""

import re
from typing import Any

MASK = "**********"
USER = re.compile(r"(?<=://)(?![\w.-]*(:\d+)?[/?])\S{1,1024}@")  # a password may hold any character
QUERY = re.compile(r"""((?:://[^\s?]{1,2048}|/[\w.~-]{0,256})\?)([^\s'"]+)""")
SECRET_NAME = re.compile(r"password|secret|credential|extra_config|(^|_)(auth|api|access|hf)_(key|token)$")
SECRET_WORD = re.compile(r"""(?i)((?:key|token|secret|password)(?:=|\s+))("[^"]*"|'[^']*'|\S+)""")


def masked(text: str) -> str:
    """Without the user, the password and the query's values of any URL in it."""
    text = USER.sub(f"{MASK}@", text)
    return QUERY.sub(lambda url: url[1] + "&".join(map(_masked_pair, url[2].split("&"))), text)


def masked_options(options: dict[str, Any]) -> dict[str, Any]:
    def hide(name: str, value: Any) -> Any:
        if name == "train_env_vars" and isinstance(value, dict):
            return dict.fromkeys(value, MASK)
        if name == "agent_command" and isinstance(value, str):
            value = SECRET_WORD.sub(rf"\g<1>{MASK}", value)
        if value and SECRET_NAME.search(name):
            return MASK
        if isinstance(value, list):
            return [hide(name, each) for each in value]
        return masked(value) if isinstance(value, str) else value

    return {name: hide(name, value) for name, value in options.items()}


def _masked_pair(pair: str) -> str:
    name, equals, _ = pair.partition("=")
    return f"{name}={MASK}" if equals else MASK
