"""The styles of band clips: the tempi, patterns and instruments of each.

A pattern has four sixteenth notes for each beat. Each digit is the probability of an onset, in ninths. With a triplet
swing, "9990" is a triplet.
"""

from typing import NamedTuple

type DrumPattern = dict[str, str]  # by the name of a role


class PartPattern(NamedTuple):
    onsets: str  # or "kick" to follow the kick drum, or "changes" for one onset on each chord
    voicing: str  # see `Arrangement.compose_bass` and `Arrangement.compose_chords`
    instruments: str = "bass"  # names of instrument groups, separated by spaces
    # The range of a note's duration as a fraction of the time to the next onset.
    legato: tuple[float, float] = (0.5, 1.0)


class Style(NamedTuple):
    weight: float  # the relative probability of sampling this style
    tempo: tuple[float, float]
    drums: tuple[DrumPattern, ...]
    basses: tuple[PartPattern, ...]
    chords: tuple[PartPattern, ...]
    harmonies: str = "song song loop"  # names from `harmony.sample_harmony`
    leads: str = "voice voice voice voice guitar wind none"
    grooves: str = ""  # a regular expression for the styles of the recorded grooves that fit
    swings: str = "none none none none none none none sixteenth"  # names from `timeline.SWINGS`
    beats_per_bar: tuple[int, ...] = (4,)
    machine_probability: float = 0.2  # of a drum machine, with exact timing
    drum_probability: float = 0.85
    drum_level_db: tuple[float, float] = (-13, 0)  # relative to the sum of the pitched parts


QUARTERS, EIGHTHS, SIXTEENTHS = "9000", "9090", "9999"
OFFBEATS, BACKBEAT, HALVES, TRIPLETS, SWING_RIDE = "0090", "0000 9000", "9000 0000", "9990", "9000 9080"
SHORT, LONG = (0.15, 0.5), (0.85, 1.05)

ROCK_DRUMS = (
    {"kick": "9020 0031 8050 0020", "snare": "0000 9001 0100 9001", "closed_hat": EIGHTHS},
    {"kick": "9020 0041 7050 0020", "snare": BACKBEAT, "open_hat": QUARTERS},
    {"kick": "9010 0061 5060 0110", "snare": BACKBEAT, "ride": EIGHTHS, "pedal_hat": "0000 5000"},
    {"kick": "9001 0030 8031 0010", "snare": BACKBEAT, "closed_hat": "9080 9080 9080 9040", "open_hat": "0000 0030"},
    {"kick": QUARTERS, "snare": "0000 8000", "closed_hat": "7090"},
    {"kick": "9000 0030 8020 0000", "snare": "0000 7000", "tom": "8070 6071"},
)
BALLAD_DRUMS = (
    {"kick": "9002 0042 7030 0011", "side_stick": BACKBEAT, "closed_hat": EIGHTHS},
    {"kick": "9003 0033 6041 0011", "snare": BACKBEAT, "closed_hat": "9696"},
    {"kick": "9001 0042 7030 0010", "snare": BACKBEAT, "ride": EIGHTHS},
)
MACHINE_DRUMS = (
    {"kick": "9003 0041 5150 0121", "clap": BACKBEAT, "closed_hat": "8383"},
    {"kick": "9114 0143 4262 0232", "snare": "0000 9001 0100 9001", "closed_hat": "9191"},
    {"kick": "9025 0034 2360 0331", "snare": BACKBEAT, "clap": "0000 5000", "percussion": "4343"},
    {"kick": "9004 0050 4050 0120", "snare": "0000 9000 0000 9000", "closed_hat": SIXTEENTHS},
    {"kick": "9006 0060 2150 0220", "clap": "0000 8001 0000 9000"},
)
DANCE_DRUMS = (
    {"kick": QUARTERS, "snare": BACKBEAT, "closed_hat": "8404", "open_hat": "0080"},
    {"kick": QUARTERS, "clap": BACKBEAT, "closed_hat": "5595"},
    {"kick": QUARTERS, "snare": BACKBEAT, "closed_hat": SIXTEENTHS},
    {"kick": "9000 5000 9010 5010", "snare": BACKBEAT, "closed_hat": EIGHTHS},
    {"kick": QUARTERS, "snare": "0008 0080", "closed_hat": "5050"},
    {"kick": QUARTERS, "open_hat": "0070"},
)
METAL_DRUMS = (
    {"kick": SIXTEENTHS, "snare": BACKBEAT, "crash": "8000"},
    {"kick": "9099", "snare": BACKBEAT, "open_hat": QUARTERS},
    {"kick": EIGHTHS, "snare": BACKBEAT, "ride": "9070"},
    {"kick": "9252 1152 8262 1141", "snare": BACKBEAT, "open_hat": "9050"},
    {"kick": "9030 0040 7060 0030", "snare": BACKBEAT, "crash": QUARTERS},
    {"kick": "9010 0020 8070 0020", "snare": BACKBEAT, "open_hat": "9060"},
    {"kick": "9242 4141 0042 3231", "snare": "0000 0000 9000 0000", "crash": "8000"},
    {"kick": "9200 7502", "snare": OFFBEATS, "open_hat": "9060"},
)
SHUFFLE_DRUMS = (
    {"kick": "9000 0040 8010 0030", "snare": "0010 9020", "closed_hat": EIGHTHS},
    {"kick": "9000 5010", "snare": "3030 9030", "ride": "9070"},
    {"kick": "9000 0030 7000 0030", "snare": BACKBEAT, "ride": SWING_RIDE, "pedal_hat": BACKBEAT},
)
COMPOUND_DRUMS = (
    {"kick": "9020 0050 8030 0040", "snare": BACKBEAT, "closed_hat": TRIPLETS},
    {"kick": "9030 0050", "snare": "0000 9010", "ride": "9991"},
    {"kick": "9010 0030", "side_stick": BACKBEAT, "closed_hat": "9890"},
)
JAZZ_DRUMS = (
    {"kick": "2001 0010", "snare": "1020 1020", "ride": SWING_RIDE, "pedal_hat": BACKBEAT},
    {"snare": "4010 6050", "pedal_hat": BACKBEAT},
    {"kick": "1000 0010", "snare": "2030 2040", "ride": "9010 9070", "pedal_hat": BACKBEAT},
    {"kick": "4000 2000", "open_hat": HALVES, "closed_hat": "0000 9070"},
)
REGGAE_DRUMS = (
    {"kick": BACKBEAT, "side_stick": "0001 9001 0110 9011", "closed_hat": "8393"},
    {"kick": EIGHTHS, "side_stick": "0001 9001", "closed_hat": "8595"},
    {"kick": "9000 4010", "snare": BACKBEAT, "closed_hat": "8292"},
)
COUNTRY_DRUMS = (
    {"kick": "9000 0020 9000 0010", "side_stick": BACKBEAT, "closed_hat": "9060"},
    {"kick": HALVES, "snare": "4040 9040", "pedal_hat": "0000 6000"},
    {"kick": "9000 0040 9000 0010", "snare": BACKBEAT, "closed_hat": EIGHTHS},
)
WALTZ_DRUMS = (
    {"kick": "9000 0000 0010", "snare": "0000 8000 8000", "closed_hat": "9040"},
    {"kick": "9000 0010 0020", "side_stick": "0000 3000 8000", "ride": "9000 9070 9020"},
    {"kick": "9000 0000 0020 1000 0000 1030", "snare": "0000 0000 0000 9000 0000 0010", "closed_hat": "9030"},
)

POP_BASSES = (
    PartPattern("kick", "root"),
    PartPattern(EIGHTHS, "root"),
    PartPattern("9000 0070 8000 2020", "root", legato=LONG),
    PartPattern("9000 0070 8010 2030", "fifth"),
    PartPattern("9032 3153 5252 4252", "riff"),
    PartPattern("9020 4050 5050 5050", "riff"),
    PartPattern("changes", "root", legato=LONG),
)
FUNK_BASSES = (PartPattern("9124 2243 4252 3343", "riff", legato=(0.3, 0.9)), PartPattern("kick", "riff"))
WALKING_BASSES = (PartPattern("9000 9010", "walk", legato=LONG), PartPattern("9000 1010 9000 2020", "fifth"))
PAD = PartPattern("changes", "block", "pad pad organ keys strings", LONG)
POP_CHORDS = (
    PAD,
    PartPattern("9020 8070 3080 8060", "strum", "guitar", LONG),
    PartPattern("9051 8165 5572 8264", "strum", "guitar", LONG),
    PartPattern(EIGHTHS, "arpeggio", "guitar keys piano", LONG),
    PartPattern("9585", "arpeggio", "guitar keys synth piano"),
    PartPattern("9030 5181 3162 7161", "strum", "guitar", (0.3, 1.0)),
    PartPattern("9016 1171 4052 4151", "block", "guitar piano", (0.4, 1.0)),
    PartPattern(QUARTERS, "block", "piano keys"),
    PartPattern(EIGHTHS, "block", "piano guitar synth distorted"),
    PartPattern("8014 2060 3140 4130", "block", "piano keys organ synth wind guitar"),
    PartPattern("song", "song", "piano piano keys guitar"),
    PartPattern("song", "song", "piano piano keys guitar"),
)
RIFF_CHORDS = (
    PartPattern(EIGHTHS, "power", "distorted"),
    PartPattern("9030 4060 4060 5050", "power", "distorted", (0.7, 1.05)),
    PartPattern("9143 4163 5262 5253", "power", "distorted"),
    PartPattern("changes", "power", "distorted", LONG),
    PartPattern("9052 6163 6162 6262", "riff", "distorted guitar"),
)
FUNK_CHORDS = (
    PartPattern("5354 8355", "block", "guitar keys", (0.25, 0.7)),
    PartPattern("4113 3141 2232 3131", "block", "wind synth keys strings", SHORT),
    PartPattern("6243 3353", "riff", "guitar keys synth"),
    PAD,
)
BACKBEAT_CHORDS = PartPattern("0000 9010", "block", "guitar piano", SHORT)
SKANK = PartPattern("0092", "block", "guitar guitar piano organ", (0.12, 0.4))
JAZZ_CHORDS = (
    PartPattern("5020 1050 2020 2040", "block", "piano piano piano guitar keys wind organ", (0.2, 1.0)),
    PartPattern(QUARTERS, "block", "guitar", (0.4, 0.8)),
    PartPattern("changes", "block", "piano wind keys", LONG),
)
BLUES_CHORDS = (
    PartPattern(EIGHTHS, "boogie", "guitar distorted piano"),
    PartPattern("9040 7060", "riff", "guitar distorted"),
    PartPattern("9030 8070", "strum", "guitar"),
    BACKBEAT_CHORDS,
    JAZZ_CHORDS[0],
    PAD,
)

STYLES = {
    "pop": Style(11, (78, 140), ROCK_DRUMS + MACHINE_DRUMS, POP_BASSES, POP_CHORDS, grooves="pop|rock|soul|gospel"),
    "ballad": Style(6, (56, 90), BALLAD_DRUMS, POP_BASSES, POP_CHORDS, grooves="pop|rock|soul", drum_probability=0.6),
    "rock": Style(
        11,
        (85, 180),
        ROCK_DRUMS,
        POP_BASSES,
        RIFF_CHORDS + POP_CHORDS[:3],
        "song loop loop vamp blues",
        "voice voice voice distorted none",
        "rock|punk",
        "none none none none none none none none none eighth",
        machine_probability=0.05,
        drum_probability=0.93,
    ),
    "metal": Style(
        9,
        (85, 205),
        METAL_DRUMS,
        (PartPattern(EIGHTHS, "root"), PartPattern("kick", "root"), POP_BASSES[4]),
        (*RIFF_CHORDS, *(PartPattern(onsets, "power", "distorted") for onsets in ("9099", "9898", "kick"))),
        "loop vamp",
        "voice rap distorted distorted none",
        "rock|punk",
        "none none none none none none none none none none none triplet",
        machine_probability=0.05,
        drum_probability=0.95,
        drum_level_db=(-16, -3),
    ),
    "hip_hop": Style(
        8,
        (72, 118),
        MACHINE_DRUMS,
        (*FUNK_BASSES, PartPattern("kick", "root", legato=LONG)),
        FUNK_CHORDS + POP_CHORDS[3:],
        "vamp vamp loop",
        "rap rap rap rap voice",
        "hiphop|funk|breakbeat",
        "none none sixteenth",
        machine_probability=0.8,
        drum_probability=0.97,
        drum_level_db=(-9, 3),
    ),
    "dance": Style(
        6,
        (100, 145),
        DANCE_DRUMS,
        (PartPattern("9191", "octave"), PartPattern("1191", "root"), *FUNK_BASSES, *POP_BASSES[1:3]),
        (*FUNK_CHORDS, *POP_CHORDS[3:], SKANK),
        "song loop vamp",
        grooves="dance",
        machine_probability=0.6,
        drum_probability=0.95,
    ),
    "funk": Style(
        6, (78, 130), MACHINE_DRUMS, FUNK_BASSES, FUNK_CHORDS, "vamp loop song", grooves="funk|soul|neworleans|afrobeat"
    ),
    "latin": Style(
        4,
        (85, 170),
        ({"kick": "9000 0070", "side_stick": "8000 0080 0000 8000 0000 8000 0080 0000", "closed_hat": EIGHTHS},),
        (PartPattern("9000 0080 9000 0060", "fifth"), PartPattern("7000 0090 0000 8000", "fifth"), FUNK_BASSES[0]),
        (PartPattern("8030 5060 2060 3050", "block", "guitar piano"), *FUNK_CHORDS, POP_CHORDS[1]),
        "song loop jazz",
        "voice wind solo",
        "latin|afrocuban|highlife",
        machine_probability=0,
    ),
    "reggae": Style(
        4,
        (64, 108),
        REGGAE_DRUMS,
        (PartPattern("8363 4242 6353 4231", "riff"),),
        (SKANK, SKANK, SKANK, PartPattern("0707", "block", "organ keys", SHORT)),
        "loop vamp",
        "voice voice rap wind",
        swings="none sixteenth",
        drum_probability=0.97,
    ),
    "country": Style(
        7,
        (85, 210),
        COUNTRY_DRUMS,
        (PartPattern("9000 0000 9000 1000", "fifth"), POP_BASSES[3], WALKING_BASSES[0]),
        (BACKBEAT_CHORDS, PartPattern("8020 9060", "strum", "guitar"), POP_CHORDS[1], POP_CHORDS[3]),
        "slow slow song blues",
        "voice voice voice strings solo",
        "country|rockabilly|folk",
        "none none eighth",
        machine_probability=0,
        drum_probability=0.6,
        drum_level_db=(-18, -4),
    ),
    "blues": Style(
        7,
        (72, 185),
        SHUFFLE_DRUMS,
        (PartPattern("9030", "boogie"), PartPattern(EIGHTHS, "root"), *WALKING_BASSES),
        BLUES_CHORDS,
        "blues blues vamp slow",
        "voice voice solo distorted",
        "shuffle|blues",
        "eighth triplet",
        machine_probability=0,
        drum_probability=0.65,
        drum_level_db=(-16, -1),
    ),
    "compound": Style(
        5,
        (46, 95),
        COMPOUND_DRUMS,
        (PartPattern("9020 5050", "fifth"), PartPattern("9040", "boogie"), POP_BASSES[6]),
        (
            PartPattern(TRIPLETS, "arpeggio", "guitar piano", LONG),
            PartPattern("9880", "strum", "guitar piano"),
            *BLUES_CHORDS[3:],
        ),
        "song loop blues",
        "voice voice solo",
        swings="triplet",
        beats_per_bar=(2, 4),
        machine_probability=0.05,
        drum_probability=0.7,
    ),
    "jazz": Style(
        8,
        (70, 245),
        JAZZ_DRUMS,
        (WALKING_BASSES[0], *WALKING_BASSES),
        JAZZ_CHORDS,
        "jazz jazz jazz blues",
        "solo solo solo wind voice",
        "^jazz(/fast|/mediumfast|/swing)?$",
        "eighth",
        machine_probability=0,
        drum_probability=0.8,
        drum_level_db=(-22, -5),
    ),
    "waltz": Style(
        5,
        (80, 195),
        WALTZ_DRUMS,
        (PartPattern("9000 0000 2010", "root"), PartPattern("9000 2010 4010", "fifth")),
        (
            PartPattern("1000 9030 9020", "block", "guitar piano organ strings"),
            PartPattern("9010 9060 9050", "strum", "guitar", LONG),
            POP_CHORDS[3],
            PAD,
        ),
        "song loop slow",
        "voice voice strings wind",
        ".",
        "none none eighth",
        (3,),
        machine_probability=0,
        drum_probability=0.5,
        drum_level_db=(-18, -3),
    ),
}
# Overlaid on any style, from the unlabelled role "percussion".
PERCUSSION_PATTERNS = (SIXTEENTHS, EIGHTHS, BACKBEAT, QUARTERS, "5353 4363", "3124 2153 3133 5151")
