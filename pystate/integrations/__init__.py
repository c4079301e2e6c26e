"""pystate inside other libraries. A library is imported only when its integration is used."""

from pystate.integrations._patch import patch_transformers

__all__ = ["patch_transformers"]
