from tests.evaluation.fixtures import python  # noqa: F401
