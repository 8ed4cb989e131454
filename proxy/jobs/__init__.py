"""Scheduled callers: their slots, their runs, and what to say when one does not deliver.

`board` keeps the books, `conductor` tells `tidegate run` what to do next, and `roll` and `forecast` find
what deserves a notice. None of them holds state that matters: that is in `proxy.core.runs`.
"""
