"""A grid after each loop, as one HTML page with no script."""

from looplm.inspect.page import rendered
from looplm.solve import GridAnswer, grid_views


def grid_page(answer: GridAnswer, title: str = "looplm") -> str:
    """`answer` must have its `guesses`."""
    view = {"frames": grid_views.frames(answer), "layout": grid_views.layout(answer), "sure": grid_views.SURE}
    return rendered("grids", "", title=title, answer=answer, verdict=grid_views.verdict(answer), **view)
