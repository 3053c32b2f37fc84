"""Prepare the docstrings for the API reference, which griffe reads from the source."""

import griffe


class CompletedDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        decorators = [decorator.callable_path for decorator in getattr(obj, "decorators", ())]
        if "analyses.declaration.analysis" in decorators:  # It adds the shared options on import.
            obj.docstring.value = griffe.dynamic_import(obj.path).__doc__
        obj.docstring.value = obj.docstring.value.replace("\nExample:", "\nExamples:")  # Only the plural is code.
