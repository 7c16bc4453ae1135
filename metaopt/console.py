"""Where progress and notices go, apart from results."""

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
