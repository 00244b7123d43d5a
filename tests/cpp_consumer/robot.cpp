// usage: robot MODEL SAMPLE_RATE < float32 samples. Prints their events twice, from one Stream.

#include <iostream>
#include <keras_notes.hpp>

void print_events(const std::vector<keras_notes::Event>& events) {
  for (const keras_notes::Event& event : events) {
    std::cout << R"({"kind": ")" << (event.kind == keras_notes::Event::kNoteOn ? "note_on" : "note_off")
              << R"(", "time": )" << event.time << R"(, "pitch": )" << event.pitch << R"(, "velocity": )"
              << event.velocity << R"(, "confidence": )" << event.confidence << "}\n";
  }
}

int main(int, char** argv) try {
  keras_notes::Stream stream(argv[1], std::stoi(argv[2]));
  std::vector<float> samples;
  for (float sample; std::cin.read(reinterpret_cast<char*>(&sample), sizeof sample);) samples.push_back(sample);
  for (const size_t chunk_size : {samples.size(), size_t{77}}) {
    for (size_t start = 0; start < samples.size(); start += chunk_size) {
      print_events(stream.push(samples.data() + start, std::min(chunk_size, samples.size() - start)));
    }
    print_events(stream.flush());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
