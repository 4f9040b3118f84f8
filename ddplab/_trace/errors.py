"""The errors that ddplab raises on purpose, with a message that is written for the user.

The command line and `%%ranks` print only the message of such an error. Any other exception is a
bug in ddplab, and is shown with its traceback.
"""


class ExplainedError(Exception):
    """The message says what is wrong and what to do, so a traceback would not help."""


class InputError(ExplainedError, ValueError):
    """An option, a script or a file cannot be used."""


class InputTypeError(ExplainedError, TypeError):
    """A function or a variable cannot be sent to the ranks."""


class LaunchError(ExplainedError, RuntimeError):
    """This machine cannot start the ranks, or something outside ddplab has ended them."""
