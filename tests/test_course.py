import nbformat
import pytest
from nbformat.sign import NotebookNotary

from odistill.apps import lessons as course
from odistill.errors import OdistillError, OdistillWarning


@pytest.fixture(autouse=True)
def profile(tmp_path, monkeypatch):
    """A Jupyter profile that has never been used."""
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "profile"))
    return tmp_path / "profile"


def trusted(path, profile):
    with NotebookNotary(data_dir=str(profile)) as notary:
        return notary.check_signature(nbformat.read(path, as_version=4))


def add_a_cell(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print('mine')"))
    nbformat.write(notebook, path)


def test_the_whole_course_is_shipped():
    assert [lesson.name[:2] for lesson in course.shipped_lessons()] == [f"{number:02}" for number in range(1, 13)]


def test_edits_are_kept_and_deleted_lessons_come_back(tmp_path):
    folder = tmp_path / "my course" / "ñ"
    assert set(course.copy_lessons(folder).values()) == {"new"}
    edited, deleted, *others = sorted(folder.iterdir())
    add_a_cell(edited)
    mine = edited.read_bytes()
    deleted.unlink()
    states = course.copy_lessons(folder)
    assert states == {edited.name: "edited", deleted.name: "new"} | {other.name: "unchanged" for other in others}
    assert edited.read_bytes() == mine
    assert deleted.read_bytes() == course.shipped_lessons()[1].read_bytes()


def test_only_notebooks_as_shipped_become_trusted(tmp_path, profile):
    course.copy_lessons(tmp_path / "lessons")
    edited, *others = sorted((tmp_path / "lessons").iterdir())
    add_a_cell(edited)
    course.sign_lessons()
    assert not trusted(edited, profile)
    assert others and all(trusted(other, profile) for other in others)


def test_a_file_in_the_way_is_refused_and_kept(tmp_path):
    (tmp_path / "lessons").write_text("mine")
    with pytest.raises(OdistillError, match="Name another folder"):
        course.copy_lessons(tmp_path / "lessons")
    assert (tmp_path / "lessons").read_text() == "mine"


def test_a_profile_that_cannot_be_written_is_only_a_warning(profile):
    profile.write_text("not a folder")
    with pytest.warns(OdistillWarning, match="Could not sign"):
        course.sign_lessons()


def test_a_missing_jupyterlab_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(course, "find_spec", lambda name: None)
    with pytest.raises(OdistillError, match="pip install jupyterlab"):
        course.open_lessons(tmp_path)
