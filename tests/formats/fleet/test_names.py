import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.fleet import release_name


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        (".", "", "shop"),
        ("./apps/web/", "", "shop-apps-web"),
        ("apps-web", "", "shop-apps-web"),
        ("apps/Web", "", "shop-apps-web-00273f17"),
        ("apps/web_v1.2", "", "shop-apps-web-v1-2-f0f96681"),
        (
            "regions/northern-coast/warehouses/inventory-service",
            "",
            "shop-regions-northern-coast-warehouses-inventor-23922",
        ),
        (
            "regions/northern-coast/warehouses/loading/scanners",
            "",
            "shop-regions-northern-coast-warehouses-loading-6de3e",
        ),
        ("web", "envs/live.yaml", "shop-web-envs-live"),
    ],
)
def test_bundles_get_fleets_names(shop, path, options, expected):
    shop.configure(**{"bundles": [{"base": path, "options": options}]} if options else {"paths": [path]})
    assert list(shop.scan({f"{path}/{options or 'fleet.yaml'}": "{}"}).bundles) == [expected]


@settings(derandomize=True)
@given(st.text(max_size=90))
def test_any_text_gives_a_release_name_that_is_its_own_name(text):
    name = release_name(text)
    assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,51}[a-z0-9])?", name)
    assert release_name(name) == name
