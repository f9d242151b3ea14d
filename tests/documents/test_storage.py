from fastdeploy_vl.documents.store import slots as storage


def test_each_name_is_looked_at_once_however_many_files_share_it(tmp_path, monkeypatch):
    looks, read = [], storage.read_object
    monkeypatch.setattr(storage, "read_object", lambda path: looks.append(path) or read(path))
    sources = [tmp_path / str(number) / "scan.png" for number in range(50)]
    names = ["scan", *(f"scan-{number}" for number in range(2, 51))]
    for order in (1, -1):  # a later run finds each file's own name
        slots = storage.Slots(tmp_path / "out")
        assert [slots.take(source).markdown.stem for source in sources[::order]] == names[::order]
    assert len(looks) < 3 * len(sources)
