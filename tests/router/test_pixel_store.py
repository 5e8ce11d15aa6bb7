import pytest

from baton.errors import Overloaded
from baton.protocol.request import ImageCrop, Request, Sampling
from baton.router import images


def test_a_full_store_takes_only_the_crops_that_it_has(monkeypatch):
    monkeypatch.setattr(images, "MAX_HELD_BYTES", 10)
    store, request = images.PixelStore(), Request("r", [0, 0], Sampling(1), images=(ImageCrop("a", 0, 1, 1, 1),))
    store.add(request, {"a": bytes(10)})
    store.check_room({"a": bytes(10)})
    with pytest.raises(Overloaded, match="open requests' images"):
        store.check_room({"b": bytes(1)})
    store.remove(request)
    store.check_room({"b": bytes(10)})
