"""Keep the credentials in URIs out of messages and saved files."""

import re

_USER_INFO = re.compile(r"(\w*://)([^/\s:]*:(?!\d+/)\S*|[^/\s]*)@")
_AZURE_CONTAINER = re.compile(r"(abfss?|wasbs?)://[$a-z0-9-]+@", re.IGNORECASE)  # not a user name


def redact_credentials(text: str) -> str:
    """Remove the user, password and secret-looking query values of any URI in `text`."""
    text = _USER_INFO.sub(lambda match: match[0] if _AZURE_CONTAINER.fullmatch(match[0]) else match[1], text)
    return re.sub(r"(?i)([?&][\w-]*(?:pass|pwd|token|secret|key|sig)[\w-]*=)[^&\s]*", r"\1***", text)
