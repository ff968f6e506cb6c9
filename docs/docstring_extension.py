"""A Griffe extension that adapts the package's docstrings to the reference."""

import re
from typing import Any

from griffe import Docstring, Extension, Object

_CODE_OR_CALL = re.compile(r"(`[^`]*`)|\]\(")
_FIELD_COMMENT = re.compile(r"  # (?!type:|noqa)(.+)$")


class AdaptDocstrings(Extension):
    def on_instance(self, *, obj: Object, **keywords: Any) -> None:
        """Document a field by its trailing comment, and keep `lins[k](x)` from becoming a link."""
        is_field = obj.is_attribute and obj.parent.is_class and obj.lines
        if is_field and not obj.docstring and (comment := _FIELD_COMMENT.search(obj.lines[-1])):
            obj.docstring = Docstring(comment[1], parent=obj)
        if obj.docstring is not None:
            text = obj.docstring.value
            obj.docstring.value = _CODE_OR_CALL.sub(lambda match: match[1] or r"]\(", text)
