name: truncated
