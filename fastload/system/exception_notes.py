"""Adds context, such as a sample's index, to an exception that is being propagated."""


def add_error_context(error: BaseException, activity: str) -> None:
    """Adds the note "while `activity`" to `error`, and leaves its `args` unchanged.

    A dataset may raise the same exception object repeatedly, so an earlier note that starts with the same
    verb is replaced.
    """
    prefix = f"while {activity.partition(' ')[0]} "
    error.add_note(f"while {activity}")
    error.__notes__[:-1] = [note for note in error.__notes__[:-1] if not note.startswith(prefix)]


def format_error(error: BaseException) -> str:
    """Returns the message of `error` followed by its notes, which `str(error)` omits."""
    return " ".join([str(error), *(f"({note})" for note in getattr(error, "__notes__", ()))])
