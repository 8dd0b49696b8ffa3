"""How tenants, plans and published prompts may be named."""

from typing import Annotated

from pydantic import Field

NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NAME_RULE = "1 to 64 letters, digits, dots, dashes or underscores, starting with a letter or digit"
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
