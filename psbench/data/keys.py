"""The key of a categorical value: a fixed 64-bit hash of its slot and its UTF-8 text.

    key = mix(slot << 32 | length in bytes), then for each 8 bytes: key = mix(key ^ word)

Words are little-endian, the last padded with zeros; `mix` is SplitMix64's output function.
`loops.hash_bags` computes it.
"""

KEY_VERSION = 1  # Raise it with any change to the hash: saved keys would no longer match.
