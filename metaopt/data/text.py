"""Text as bytes."""

from pathlib import Path

from metaopt.errors import UserError

_MOST_BYTES = 2**30


def load_text(path: Path | None) -> bytes:
    """A file as it is stored, or else the reference manual that Python's `help` shows, each paragraph once."""
    if path is None:
        from pydoc_data.topics import topics

        paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise UserError(f"{path} is not a file of at most 1 GiB. Set task.path to a text file.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check task.path and its permissions.") from error
