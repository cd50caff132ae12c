"""Python imports this as it starts, so a rank's process has the cards too."""

from support.simulated_card import interpreter, runtime, tensors

tensors.install()
runtime.install()
interpreter.install()
