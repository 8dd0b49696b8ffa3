"""What a build's registers will show once it has booted, computed from its files."""

from keyturn.image.measure.uki import pcrs

__all__ = ["pcrs"]
