"""A folder with too many files to list."""

from unittest import mock

from absl.testing import absltest, parameterized

from tests import helpers
from tf_hooks.core.data import file_digests


class LargeFolderTest(helpers.TestCase):
    def add(self, path):
        (self.dir / path).parent.mkdir(parents=True, exist_ok=True)
        (self.dir / path).write_text(path)

    def digest(self):
        found = file_digests.FileDigests()
        found.look_under([str(self.dir)])
        with mock.patch.object(file_digests, "_ALL_FILES", 3):
            return found.of_unused_folders()

    @parameterized.parameters("2029/31/part", "2029/20/more", "2025a/01/part")
    def test_the_latest_day_or_a_new_folder_is_other_data(self, new):
        for year in range(2020, 2030):
            for day in range(10, 21):
                self.add(f"{year}/{day}/part")
        before = self.digest()
        self.assertEqual(self.digest(), before)
        self.add(new)
        self.assertNotEqual(self.digest(), before)


if __name__ == "__main__":
    absltest.main()
