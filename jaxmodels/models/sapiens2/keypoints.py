"""The pose head's keypoints: their names, the bones between them, and how exactly people can place each."""

import itertools
from collections.abc import Sequence

_SIDES = ("left", "right")
# COCO's and COCO-WholeBody's deviations, as shares of a person's size. A finger's run from its base to its tip.
_BODY = {"nose": 0.026, "eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_BODY |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089, "neck": 0.079}
_BODY |= {"olecranon": 0.072, "cubital_fossa": 0.072, "acromion": 0.079}
_FEET = {"big_toe": (0.068, 0.092), "small_toe": (0.066, 0.094), "heel": (0.066, 0.094)}
_FINGERS = {
    "thumb": (0.022, 0.035, 0.037, 0.047),
    "forefinger": (0.026, 0.025, 0.024, 0.035),
    "middle_finger": (0.018, 0.024, 0.022, 0.026),
    "ring_finger": (0.017, 0.021, 0.021, 0.032),
    "pinky_finger": (0.020, 0.019, 0.022, 0.031),
}
_JOINTS = ("_third_joint", "2", "3", "4")
_FACE = tuple(f"face_{number}" for number in range(238))


def _both(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in _SIDES]


def _hand(side: str) -> list[str]:
    joints = [f"{side}_{finger}{joint}" for finger in _FINGERS for joint in reversed(_JOINTS)]
    return [*joints, f"{side}_wrist"]


KEYPOINTS = (
    "nose",
    *_both("eye", "ear", "shoulder", "elbow", "hip", "knee", "ankle"),
    *(f"{side}_{part}" for side in _SIDES for part in _FEET),
    *_hand("right"),
    *_hand("left"),
    *_both("olecranon", "cubital_fossa", "acromion"),
    "neck",
    *_FACE,
)
"""The 308 of the releases, in their order."""


def _whole_body_hand(side: str) -> list[tuple[str, ...]]:
    joints = (
        (f"{side}_{finger}{joint}", f"{side}_{finger}{number}")
        for finger in _FINGERS
        for number, joint in enumerate(_JOINTS, 1)
    )
    return [(f"{side}_hand_root",), *joints]


WHOLE_BODY_NAMES: dict[str, list[tuple[str, ...]]] = {
    "foot_kpts": [(f"{side}_{part}",) for side in _SIDES for part in _FEET],
    "face_kpts": [(f"face_{number}",) for number in range(68)],
    **{f"{side}hand_kpts": _whole_body_hand(side) for side in _SIDES},
}
"""The names of COCO-WholeBody's further points, in the releases and then in MMPose."""


def _sigmas() -> dict[str, float]:
    sigmas: dict[str, float] = {}
    for part, sigma in _BODY.items():
        sigmas |= dict.fromkeys((part, *_both(part)), sigma)
    for part, left_and_right in _FEET.items():
        sigmas.update(zip(_both(part), left_and_right, strict=True))
    for finger, joint_sigmas in _FINGERS.items():
        for joint, sigma in zip(_JOINTS, joint_sigmas, strict=True):
            sigmas |= dict.fromkeys(_both(finger + joint), sigma)
    return sigmas | dict.fromkeys(_FACE, 0.01)


SIGMAS = _sigmas()

_LIMBS = [("shoulder", "elbow", "wrist"), ("shoulder", "hip", "knee", "ankle"), ("eye", "ear")]
_LIMBS += [("ankle", part) for part in _FEET]
_LIMBS += [("wrist", *(finger + joint for joint in _JOINTS)) for finger in _FINGERS]
_CHAINS = [[f"{side}_{part}" for part in limb] for limb in _LIMBS for side in _SIDES]
_CHAINS += [_both("shoulder"), _both("hip"), ["left_eye", "nose", "right_eye"]]


def bones(names: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the pairs of keypoints to join. A skeleton that lacks a joint of a limb goes straight past it."""
    pairs: list[tuple[int, int]] = []
    for chain in _CHAINS:
        present = [names.index(name) for name in chain if name in names]
        pairs += itertools.pairwise(present)
    return pairs
