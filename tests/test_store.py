import torch

from torch_ope.store import Saved, Store


def test_work_is_done_once_and_again_after_damage(tmp_path):
    made = []

    def make():
        made.append(1)
        return Saved({"n": len(made)}, {"x": torch.arange(3)})

    Store(tmp_path).once("a", make)
    fields, tensors = Store(tmp_path).once("a", make)
    assert fields == {"n": 1} and tensors["x"].tolist() == [0, 1, 2]
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-4])
    assert Store(tmp_path).once("a", make).fields == {"n": 2}
    assert [Store(None).once("a", make).fields["n"] for _ in range(2)] == [3, 4]


def test_saving_removes_another_contexts_work_and_no_other_file(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old, new = Store(tmp_path, "old"), Store(tmp_path, "new")
    old.put("a", Saved(1, {}))
    assert (old.keys(), new.keys(), new.get("a")) == (["a"], [], None)
    new.put("b", Saved(2, {}))
    assert (old.keys(), new.keys()) == ([], ["b"])
    new.drop("b")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
