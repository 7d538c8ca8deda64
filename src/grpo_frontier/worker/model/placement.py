"""Where a policy's weights are kept between uses."""

from contextlib import AbstractContextManager, nullcontext


class Placement:
    """All weights stay on the device. An engine that keeps them elsewhere gives its own.

    An update gets its weights from the engine. Everything else that runs or saves a policy asks
    the policy's placement first, and need not know where the weights come from.
    """

    def model(self) -> AbstractContextManager[object]:
        """Inside, the policy can be run without gradient, or saved.

        Every process must enter together. Once inside, each may run as many passes as it likes.
        """
        return nullcontext()
