from tests.training.conftest import no_poster_plot, planned, planned_once  # noqa: F401
