"""The published presets of Consensus-Weighted Blending. The first of each family is its default."""

from modelutils.maths.cwb import Config


def _presets(position: float, **rows: tuple[float, float, float, float]) -> dict[str, Config]:
    """Rows are (alignment threshold, similarity threshold, alpha, beta); the words of a name set the switches."""
    presets = {}
    for name, (alignment, similarity, alpha, beta) in rows.items():
        words = name.split("_")
        presets[name] = Config(
            consensus_type="median" if "medn" in words else "mean",
            alignment_method="similarity" if "sim" in words else "index",
            alignment_threshold=alignment,
            similarity_threshold=similarity,
            power_alpha=alpha,
            diversity_beta=beta,
            rescale_norm="rn" in words,
            dynamic_similarity_contrast="dsc" in words,
            soft_comfort_bandpass="softcb" in words,
            position_weight=position,
        )
    return presets


_FOCUSED = _presets(
    0.2,
    focused_strong_sim_medn=(0.85, 0.6, 1.25, 0),
    focused_balance_sim_medn=(0.75, 0.55, 1.25, 0),
    focused_soft_sim_medn=(0.55, 0.5, 1.25, 0),
    focused_weak_sim_medn=(0.25, 0.35, 1.25, 0),
)
DENSE = _presets(
    0.0,
    balanced_mean=(0, 0, 1, 0),
    robust_medn=(0, 0, 2, 0),
    selective_mean=(0, 0.3, 3, 0),
    varied_mean_rn_softcb=(0, 0, 1.5, 2),
    diverse_medn_rn_dsc_softcb=(0, 0, 2, 4),
    strongdiv_medn_rn_dsc_softcb=(0, 0, 2, 10),
)
EMBEDDING = {
    **_presets(0.0, balanced_idx_mean=(0, 0, 1.5, 0), robust_idx_medn=(0, 0, 2, 0)),
    **_presets(
        0.1,
        balanced_sim_mean=(0.4, 0, 1.5, 0),
        robust_sim_medn=(0.4, 0, 2, 0),
        varied_sim_mean_rn_softcb=(0.2, 0, 1.5, 2),
        diverse_sim_medn_rn_dsc_softcb=(0, 0, 2, 4),
    ),
    **_FOCUSED,
}
LORA = {
    **_presets(
        0.05,
        broad_sim_medn_rn_softcb=(0, 0, 2, 4),
        moderate_sim_medn_rn_softcb=(0.0005, 0, 2, 4),
        conservative_sim_medn_rn_softcb=(0.0025, 0, 2, 4),
        direct_idx_medn_rn_softcb=(0, 0, 2, 4),
        broad_sim_mean_rn_softcb=(0, 0, 2, 4),
        neutral_sim_medn_rn=(0, 0, 2, 0),
        focused_sim_medn_rn_dsc_softcb=(0, 0, 2, 4),
        strongfocus_sim_medn_rn_dsc_softcb=(0, 0, 2, 7),
    ),
    **_FOCUSED,
}
