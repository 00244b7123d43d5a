#!/usr/bin/env bash
# Collect drum samples, grooves, songs and scores in the layout that `keras-notes prepare --bands` reads.
# Needs Debian or Ubuntu (for `apt-get download`). docs/rhythm.md lists the repositories to clone.
# usage: scripts/collect_band_material.sh REPOSITORIES_DIRECTORY OUTPUT_DIRECTORY
set -euo pipefail
shopt -s nullglob
repositories=$(realpath "$1") output_directory=$2
temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT
(cd "$temp_dir" && apt-get download -qq sonic-pi-samples && dpkg -x ./*.deb .)
sonic_pi=$temp_dir/usr/share/sonic-pi/samples
virtuosity=$repositories/virtuosity_drums/Samples
muldjord=$repositories/DrumGizmo.MuldjordKit/DrumGizmo/MuldjordKit/Samples

mkdir -p "$output_directory/scores"
cp -r "$repositories/drums-with-llm/groove" "$output_directory/grooves"
cp -r "$repositories/POP909-Dataset/POP909" "$output_directory/songs"
for name in Lieder StringQuartets; do
    # The MusicXML reader rejects sq8955300, Berg's Op. 3.
    find "$repositories/$name/scores" -name '*.mxl' ! -name sq8955300.mxl -exec cp -t "$output_directory/scores" {} +
done

copy_samples() { # ROLE STRIDE FILE...: copies every STRIDE-th file
    local files=("${@:3}") role_directory=$output_directory/drums/$1
    mkdir -p "$role_directory"
    for ((index = 0; index < ${#files[@]}; index += $2)); do cp "${files[index]}" "$role_directory"; done
}

copy_samples kick 1 "$sonic_pi"/{bd_*,drum_bass_*,drum_heavy_kick*,elec_*_kick*}
copy_samples kick 5 "$virtuosity"/{kickmic,lofi,mid,room}/kick/*
copy_samples kick 7 "$muldjord"/KdrumL/*-{KdrumL,AmbL}.flac "$muldjord"/KdrumR/*-KdrumR.flac
copy_samples snare 1 "$sonic_pi"/{sn_*,drum_snare_*,elec_*snare*}
copy_samples snare 9 "$virtuosity"/{snaremic,lofi,mid,oh,room}/snare/*_{center,offcenter,rimshot,muted}_*
copy_samples snare 7 "$muldjord"/Snare/*-{Snare_top,Snare_bottom,OHL,AmbL}.flac
copy_samples side_stick 7 "$virtuosity"/{snaremic,mid,room}/snare/*_crossstick_*
copy_samples clap 1 "$sonic_pi"/perc_snap*
copy_samples closed_hat 1 "$sonic_pi"/drum_cymbal_closed*
copy_samples closed_hat 3 "$virtuosity"/{lofi,mid,oh,room}/hh/*_closed_*
copy_samples closed_hat 5 "$muldjord"/HihatClosed/*-{Hihat,OHL,AmbL}.flac
copy_samples pedal_hat 1 "$sonic_pi"/drum_cymbal_pedal*
copy_samples pedal_hat 3 "$virtuosity"/{lofi,mid,oh,room}/hh/*_pedal_*
copy_samples open_hat 1 "$sonic_pi"/drum_cymbal_open*
copy_samples open_hat 7 "$virtuosity"/{lofi,mid,oh,room}/hh/*_{open,half,34}_*
copy_samples open_hat 5 "$muldjord"/HihatOpen/*-{Hihat,OHL,AmbL}.flac
copy_samples tom 1 "$sonic_pi"/{drum_tom_*,elec_fuzz_tom*}
copy_samples tom 7 "$virtuosity"/{lofi,mid,room}/?tom/*_center_*
copy_samples tom 7 "$muldjord"/Tom?/*-{OHL,AmbL}.flac
copy_samples crash 1 "$sonic_pi"/drum_splash_*
copy_samples crash 5 "$virtuosity"/{lofi,oh,room}/crash/*
copy_samples crash 4 "$muldjord"/{China,Crash?}/*-{OHL,AmbR}.flac
copy_samples ride 1 "$sonic_pi"/drum_cymbal_{soft,hard}*
copy_samples ride 5 "$virtuosity"/{lofi,mid,oh,room}/*ride/*_{ride_ride,bell}_*
copy_samples ride 4 "$muldjord"/Ride*/*-OHL.flac
copy_samples percussion 1 "$sonic_pi"/{tabla_{na,te,tun}*,drum_cowbell*,elec_{blip,tick,wood}*,vinyl_scratch*}
copy_samples percussion 6 "$virtuosity"/perc/oh/{bongo?,cabasa,claves,conga,cowbell,shaker,tambourine,tumba,woodblock}/*
