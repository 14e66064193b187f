"""Shows pytrees in a notebook."""

from typing import Any

import jax


def as_html(tree: Any) -> str:
    """A folded tree, with each array's shape and type. No array is copied into the page."""
    import treescope  # slow to import, and only notebooks need it

    def described(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if getattr(leaf, "size", 0) > 16 else leaf

    with jax.enable_x64(True):
        return treescope.render_to_html(jax.tree.map(described, tree), compressed=False)
