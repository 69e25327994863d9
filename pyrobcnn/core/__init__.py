"""An import path that released guides use."""
