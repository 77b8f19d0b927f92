import cv2
import numpy as np
import pytest

from sharedparts.features import AffineSift, DenseSift, KeypointSift

SIFT_TYPES = [DenseSift(), KeypointSift(), AffineSift()]


@pytest.mark.parametrize("size", [2, 4, 5])
def test_dense_descriptors_agree_with_opencv(draw, size):
    image = draw()
    # OpenCV smooths to sigma 1.6, and assumes that the camera supplied 0.5 of it.
    sift = DenseSift(sizes=(size,), blur=np.sqrt(1.6**2 - 0.5**2) / size, min_contrast=0, border=20)
    points, ours = sift(image)
    keypoints = [cv2.KeyPoint(x, y, size, angle=0) for x, y in points]
    _, theirs = cv2.SIFT.create().compute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), keypoints)
    histograms = 512 * ours**2 / np.linalg.norm(ours**2, axis=1, keepdims=True)
    assert len(points) > 100
    np.testing.assert_allclose(histograms.clip(max=255), theirs, atol=1)  # OpenCV rounds.


def test_several_sizes_give_the_features_of_each(draw):
    both = DenseSift(sizes=(3, 6))(draw())
    apart = [DenseSift(sizes=(size,))(draw()) for size in (3, 6)]
    for joined, parts in zip(both, zip(*apart, strict=True), strict=True):
        np.testing.assert_array_equal(joined, np.concatenate(parts))


def test_dense_features_follow_an_object_on_a_noisy_background(draw):
    scene = np.random.default_rng(0).normal(200, 5, (200, 200, 3)).astype(np.uint8)
    scene[110:160, 30:80] = draw(width=50, height=50)
    points, _ = DenseSift()(scene)
    assert np.abs(points - (54.5, 134.5)).max() < 25 + 18
    np.testing.assert_allclose(points.mean(axis=0), (54.5, 134.5), atol=3)


@pytest.mark.parametrize("features", SIFT_TYPES, ids=lambda features: type(features).__name__)
class TestEverySiftType:
    def test_gives_unit_descriptors_at_points_inside_the_image(self, features, draw):
        points, descriptors = features(draw(width=160, height=60))
        assert points.shape == (len(descriptors), 2)
        assert (descriptors.dtype, descriptors.shape[1]) == (np.float32, 128)
        np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 1, rtol=1e-5)
        assert ((points >= 0) & (points < (160, 60))).all()
        assert points[:, 0].max() > 100

    def test_takes_grey_arrays(self, features, draw):
        grey = draw()[..., 0].copy()
        np.testing.assert_array_equal(features(grey)[1], features(np.dstack([grey] * 3))[1])

    @pytest.mark.parametrize("shape", [(1, 1), (2, 300), (80, 80)])
    def test_finds_nothing_in_a_plain_or_tiny_image(self, features, shape):
        points, descriptors = features(np.full((*shape, 3), 99, np.uint8))
        assert (points.shape, descriptors.shape) == ((0, 2), (0, 128))


def test_keypoints_are_upright_and_not_repeated(draw):
    _, descriptors = KeypointSift()(draw())
    _, turned = KeypointSift()(np.rot90(draw()).copy())
    assert len(np.unique(descriptors, axis=0)) == len(descriptors)
    assert np.median((descriptors @ turned.T).max(axis=1)) < 0.95


def test_affine_descriptors_survive_a_change_of_viewpoint(draw):
    image = cv2.resize(draw(), None, fx=2, fy=2)
    warp = np.array([[0.5, 0, 0], [0.5, 1.1, 0]])
    slanted = cv2.warpAffine(image, warp, (120, 320), borderMode=cv2.BORDER_REFLECT)

    def share_matched(features):
        (points, descriptors), (moved, others) = features(image), features(slanted)
        nearest = moved[(descriptors @ others.T).argmax(axis=1)]
        return np.mean(np.linalg.norm(nearest - points @ warp[:, :2].T, axis=1) < 4)

    assert share_matched(AffineSift()) > max(0.5, share_matched(KeypointSift()) + 0.2)


@pytest.mark.parametrize("setting", [{"step": 0}, {"step": 2.5}, {"sizes": ()}, {"blur": np.nan}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        DenseSift(**setting)


def test_a_keypoint_lies_at_the_centre_of_its_spot():
    y, x = np.indices((48, 64))
    spot = 255 * np.exp(-((x - 32) ** 2 + (y - 24) ** 2) / 32)
    points, _ = KeypointSift()(spot.astype(np.uint8))
    assert np.abs(points - (32, 24)).max(axis=1).min() < 0.05
