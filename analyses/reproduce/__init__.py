"""The five papers' checkable claims beside ours. A paper is data: what to run, and how to read each claim off it."""
