from tests.export.conftest import _reference_device  # noqa: F401
