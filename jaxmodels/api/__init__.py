"""The Python API: a loaded model, and a conversation with it."""

from jaxmodels.api.chat import Chat
from jaxmodels.api.model import Model, load
from jaxmodels.inference.generation import Reply

__all__ = ["Chat", "Model", "Reply", "load"]
