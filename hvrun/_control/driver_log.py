"""Let a rank write on the driver's screen, even when its other output isn't shown there."""

_LIMIT = 4000


def log_to_driver(message: str) -> None:
    """Print a message, cut at 4000 characters, on the driver's stdout. Outside a job, print it."""
    from hvrun._control import link, messages  # not at the top, to keep `import hvrun` quick

    text = str(message)[:_LIMIT]
    if link.current and not link.current.forked:
        link.current.send(messages.Log(text))
    else:
        print(text, flush=True)
