from relgraph.io.ids import ByImage


def test_a_flickr8k_name_and_its_number_find_each_other():
    assert ByImage([("a/1234567_0123abcdef.jpg", 1)]).get(1234567) == 1
    assert ByImage([("1234567", 1)]).get("1234567_0123abcdef.jpg") == 1


def test_names_of_a_date_and_a_time_stay_apart():
    photos = [("20240501_1714550400.jpg", 1), ("20240501_1714550999.jpg", 2)]
    assert ByImage(photos).get("20240501_1714550999") == 2
    assert ByImage(photos[:1]).get("20240501_1714550999.jpg") is None
