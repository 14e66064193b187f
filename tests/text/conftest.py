from tests.evaluation.fixtures import model, model_with_bos, python, text  # noqa: F401
