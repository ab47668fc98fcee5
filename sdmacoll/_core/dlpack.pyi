from typing import Any

from numpy.typing import NDArray

def view_capsule(capsule: object) -> NDArray[Any]: ...
