// Prints the note events detected in mono 16-bit little-endian PCM from standard input.
//
//     arecord -q -t raw -f S16_LE -c 1 -r 16000 | listen model.onnx

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <keras_notes.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Blocks until data is available, and reads up to `max_bytes`. Returns the byte count, or 0 at end of file.
size_t read_available_bytes(uint8_t* bytes, size_t max_bytes) {
  for (;;) {
    const ssize_t count = read(STDIN_FILENO, bytes, max_bytes);
    if (count >= 0) return static_cast<size_t>(count);
    if (errno != EINTR) throw std::runtime_error(std::strerror(errno));
  }
}

void print_events(const std::vector<keras_notes::Event>& events) {
  for (const keras_notes::Event& event : events) {
    std::printf("{\"kind\": \"%s\", \"time\": %.4f, \"pitch\": %d, \"velocity\": %d, \"confidence\": %.3f}\n",
                event.kind == keras_notes::Event::kNoteOn ? "note_on" : "note_off", event.time, event.pitch,
                event.velocity, event.confidence);
  }
  std::fflush(stdout);
}

void transcribe_stdin(keras_notes::Stream& stream) {
  if (isatty(STDIN_FILENO)) {
    throw std::runtime_error("pipe sound in, as from: arecord -q -t raw -f S16_LE -c 1 -r " +
                             std::to_string(stream.sample_rate()));
  }
  uint8_t pcm[1 << 15];
  size_t byte_count = 0;
  while (const size_t bytes_read = read_available_bytes(pcm + byte_count, sizeof pcm - byte_count)) {
    byte_count += bytes_read;
    std::vector<int16_t> samples(byte_count / 2);
    for (size_t i = 0; i < samples.size(); ++i) samples[i] = static_cast<int16_t>(pcm[2 * i] | pcm[2 * i + 1] << 8);
    print_events(stream.push(samples.data(), samples.size()));
    pcm[0] = pcm[byte_count - 1];  // a read may end within a sample
    byte_count %= 2;
  }
  print_events(stream.flush());
}

void close_input(int) { dup2(open("/dev/null", O_RDONLY), STDIN_FILENO); }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    std::fputs("usage: listen MODEL.onnx < mono 16-bit little-endian PCM at the model's sample rate\n", stderr);
    return 1;
  }
  // Treat these signals as end of file, so that every active note gets a note_off.
  for (const int signal_number : {SIGINT, SIGTERM}) std::signal(signal_number, close_input);
  try {
    keras_notes::Stream stream(argv[1], keras_notes::kModelSampleRate);
    transcribe_stdin(stream);
  } catch (const std::exception& error) {
    std::string reason = error.what();
    std::replace(reason.begin(), reason.end(), '\n', ' ');
    std::fprintf(stderr, "listen: %s: %s\n", argv[1], reason.c_str());
    return 1;
  }
}
