// Live note detection with a graph that keras-notes exported. It needs only C++17 and ONNX Runtime.
//
//     keras_notes::Stream stream("model.onnx", 16000);
//     for (const keras_notes::Event& event : stream.push(samples, sample_count)) react(event);
//
// Errors are thrown as std::exception. A Stream must be used by one thread at a time.

#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <limits>
#include <locale>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace keras_notes {

struct Event {
  enum Kind { kNoteOn, kNoteOff } kind;
  double time;       // in seconds since the stream began
  int pitch;         // a MIDI note number
  int velocity;      // from 1 to 127
  float confidence;  // from 0 to 1
};

// Pass this as `sample_rate` to accept the model's rate, and read it from Stream::sample_rate().
inline constexpr int kModelSampleRate = 0;

namespace detail {

inline constexpr int kFormatVersion = 2;
inline constexpr size_t kMaxHopsPerRun = 48;
inline constexpr double kMinNoteSeconds = 0.01;

enum Output { kOnset, kSounding, kOnsetShift, kVelocity, kConfidence };
inline constexpr const char* kOutputNames[] = {"onset", "sounding", "onset_shift", "velocity", "confidence"};

struct Timing {
  double sample_rate;
  size_t hop;
  double latency;
  int lowest_pitch;
};

inline std::vector<char> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(std::strerror(errno));
  return {std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()};
}

inline Timing read_timing(const Ort::ModelMetadata& metadata) {
  Ort::AllocatorWithDefaultOptions allocator;
  const auto get_number = [&](const std::string& key) {
    const auto text = metadata.LookupCustomMetadataMapAllocated(key.c_str(), allocator);
    if (!text) throw std::runtime_error("not exported by keras-notes: its metadata has no " + key);
    std::istringstream stream(text.get());
    stream.imbue(std::locale::classic());  // the host program's locale may have a decimal comma
    double number;
    if (!(stream >> number)) throw std::runtime_error("its " + key + " is not a number");
    return number;
  };
  if (get_number("format_version") > kFormatVersion) {
    throw std::runtime_error("its format_version is newer than " + std::to_string(kFormatVersion) +
                             ", which this program reads");
  }
  if (metadata.LookupCustomMetadataMapAllocated("bins_per_key", allocator) && get_number("format_version") < 2) {
    throw std::runtime_error("a melody graph of format 1 gives no notes; export the model again");
  }
  const double sample_rate = get_number("sample_rate"), hop = get_number("hop"), latency = get_number("latency");
  if (!(sample_rate >= 1 && hop >= 1 && latency >= 0)) {
    throw std::runtime_error("its sample_rate, hop or latency is out of range");
  }
  return {sample_rate, static_cast<size_t>(hop), latency, static_cast<int>(get_number("lowest_pitch"))};
}

inline Ort::Env create_environment() {
  // Otherwise ONNX Runtime stores a device ID and sends telemetry.
#ifdef _WIN32
  _putenv_s("ORT_DISABLE_TELEMETRY", "1");
#else
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
#endif
  return Ort::Env(ORT_LOGGING_LEVEL_FATAL);  // errors are thrown as exceptions
}

inline Ort::SessionOptions create_single_thread_options() {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  return options;
}

// An exported model, and its streaming state.
class Graph {
 public:
  Graph(const std::vector<char>& model, const Ort::SessionOptions& options)
      : session_(environment_, model.data(), model.size(), options), timing_(read_timing(session_.GetModelMetadata())) {
    inputs_.emplace_back(nullptr);  // index 0 is reserved for the audio
    for (size_t i = 0; i < session_.GetInputCount(); ++i) {
      const std::string name = session_.GetInputNameAllocated(i, allocator_).get();
      if (name != "audio" && name.rfind("state_", 0) != 0) continue;  // `sensitivity` is optional
      const std::vector<int64_t> shape = session_.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape();
      if (name == "audio") {
        if (shape.at(1) > 0) hops_per_run_ = 1;  // a portable graph
        continue;
      }
      inputs_.push_back(Ort::Value::CreateTensor<float>(allocator_, shape.data(), shape.size()));
      input_names_.push_back(name);
      output_names_.push_back("new_" + name);
    }
    reset();
  }

  const Timing& timing() const { return timing_; }

  size_t hops_per_run() const { return hops_per_run_; }

  void reset() {
    for (auto state = inputs_.begin() + 1; state != inputs_.end(); ++state) {
      std::fill_n(state->GetTensorMutableData<float>(), state->GetTensorTypeAndShapeInfo().GetElementCount(), 0.0f);
    }
  }

  // Runs the model on `sample_count` samples, a multiple of `hop`. Returns one (1, frames, keys) tensor per Output.
  std::vector<Ort::Value> run(const float* samples, size_t sample_count) {
    const int64_t shape[] = {1, static_cast<int64_t>(sample_count)};
    inputs_[0] = Ort::Value::CreateTensor<float>(allocator_, shape, std::size(shape));
    std::copy_n(samples, sample_count, inputs_[0].GetTensorMutableData<float>());
    auto outputs = session_.Run(Ort::RunOptions(), to_c_strings(input_names_).data(), inputs_.data(), inputs_.size(),
                                to_c_strings(output_names_).data(), output_names_.size());
    const auto new_state = outputs.begin() + std::size(kOutputNames);
    std::move(new_state, outputs.end(), inputs_.begin() + 1);
    outputs.erase(new_state, outputs.end());
    return outputs;
  }

 private:
  static std::vector<const char*> to_c_strings(const std::vector<std::string>& names) {
    std::vector<const char*> pointers;
    for (const std::string& name : names) pointers.push_back(name.c_str());
    return pointers;
  }

  Ort::Env environment_ = create_environment();
  Ort::AllocatorWithDefaultOptions allocator_;
  Ort::Session session_;
  Timing timing_;
  size_t hops_per_run_ = kMaxHopsPerRun;
  std::vector<std::string> input_names_{"audio"};
  std::vector<std::string> output_names_{std::begin(kOutputNames), std::end(kOutputNames)};
  std::vector<Ort::Value> inputs_;
};

// Decodes frames to events. A note lasts from an onset until its key is inactive or has a new onset.
class Decoder {
 public:
  explicit Decoder(const Timing& timing) : timing_(timing) {}

  // Appends to `events`. No note starts at or after `duration`, in seconds.
  void decode_frames(const std::vector<Ort::Value>& outputs, double duration, std::vector<Event>& events) {
    const std::vector<int64_t> shape = outputs[kOnset].GetTensorTypeAndShapeInfo().GetShape();
    for (const Ort::Value& output : outputs) {
      const auto info = output.GetTensorTypeAndShapeInfo();
      if (shape.size() != 3 || shape[0] != 1 || info.GetShape() != shape ||
          info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
        throw std::runtime_error("its outputs are not float32 (1, frames, keys)");
      }
    }
    key_states_.resize(shape[2]);
    for (int64_t frame = 0; frame < shape[1]; ++frame, ++frame_count_) {
      for (size_t key = 0; key < key_states_.size(); ++key) {
        const auto get_value = [&](Output output) {
          return outputs[output].GetTensorData<float>()[frame * key_states_.size() + key];
        };
        KeyState& state = key_states_[key];
        const bool has_onset = get_value(kOnset) > 0.5f;
        const double frame_position = static_cast<double>(frame_count_) + (has_onset ? get_value(kOnsetShift) : 0);
        double time = frame_position * timing_.hop / timing_.sample_rate - timing_.latency;
        if (state.note_on && (has_onset || get_value(kSounding) <= 0.5f)) {
          events.push_back(end_note(state, std::min(time, duration)));
        }
        time = std::max(state.last_offset, time);
        if (has_onset && time < duration) {
          state.note_on = Event{Event::kNoteOn, time, timing_.lowest_pitch + static_cast<int>(key),
                                static_cast<int>(std::lrint(get_value(kVelocity))), get_value(kConfidence)};
          events.push_back(*state.note_on);
        }
      }
    }
  }

  void end_active_notes(double duration, std::vector<Event>& events) {
    for (KeyState& state : key_states_) {
      if (state.note_on) events.push_back(end_note(state, duration));
    }
  }

 private:
  struct KeyState {
    std::optional<Event> note_on;  // of the active note
    double last_offset = 0;        // end time of the previous note, in seconds
  };

  static Event end_note(KeyState& state, double time) {
    Event event = *std::exchange(state.note_on, std::nullopt);
    event.kind = Event::kNoteOff;
    event.time = state.last_offset = std::max(time, event.time + kMinNoteSeconds);
    return event;
  }

  Timing timing_;
  int64_t frame_count_ = 0;
  std::vector<KeyState> key_states_;
};

}  // namespace detail

// Turns mono samples, in chunks of any length, into note events.
class Stream {
 public:
  // Throws if `sample_rate`, that of the audio in Hz, is not the model's. By default, inference uses one thread.
  Stream(const std::string& model_path, int sample_rate,
         const Ort::SessionOptions& options = detail::create_single_thread_options())
      : graph_(detail::read_file(model_path), options), decoder_(graph_.timing()) {
    if (sample_rate != kModelSampleRate && sample_rate != this->sample_rate()) {
      const std::string rate = std::to_string(sample_rate);
      throw std::invalid_argument("expected sample_rate " + std::to_string(this->sample_rate()) + ", but got " + rate +
                                  "; export the model with --sample-rate " + rate);
    }
  }

  int sample_rate() const { return static_cast<int>(graph_.timing().sample_rate); }

  // Returns the events that these samples complete. Full scale is 1.
  std::vector<Event> push(const float* samples, size_t sample_count) {
    // One NaN or infinity would stay in the recurrent state.
    std::transform(samples, samples + sample_count, std::back_inserter(buffer_),
                   [](float sample) { return std::isfinite(sample) ? sample : 0.0f; });
    sample_count_ += sample_count;
    return process_buffer(std::numeric_limits<double>::infinity());
  }

  std::vector<Event> push(const int16_t* samples, size_t sample_count) {
    std::vector<float> scaled(sample_count);
    std::transform(samples, samples + sample_count, scaled.begin(), [](int16_t sample) { return sample / 32768.0f; });
    return push(scaled.data(), sample_count);
  }

  // Returns the remaining events, with a note-off for each active note. The next push starts again at time 0.
  std::vector<Event> flush() {
    const detail::Timing& timing = graph_.timing();
    const double duration = sample_count_ / timing.sample_rate;
    // Zero-pad to complete the last hop and to flush the notes that the model's latency still delays.
    const size_t padding_hops = 2 * std::lrint(timing.latency * timing.sample_rate / timing.hop);
    buffer_.resize(((buffer_.empty() ? 0 : 1) + padding_hops) * timing.hop);
    std::vector<Event> events = process_buffer(duration);
    decoder_.end_active_notes(duration, events);
    graph_.reset();
    decoder_ = detail::Decoder(timing);
    sample_count_ = 0;
    return events;
  }

 private:
  // Runs the graph on every whole hop in `buffer_`.
  std::vector<Event> process_buffer(double duration) {
    std::vector<Event> events;
    const size_t hop = graph_.timing().hop;
    size_t start = 0;
    while (const size_t hop_count = std::min((buffer_.size() - start) / hop, graph_.hops_per_run())) {
      decoder_.decode_frames(graph_.run(buffer_.data() + start, hop_count * hop), duration, events);
      start += hop_count * hop;
    }
    buffer_.erase(buffer_.begin(), buffer_.begin() + start);
    return events;
  }

  detail::Graph graph_;
  detail::Decoder decoder_;
  std::vector<float> buffer_;  // less than one hop, between calls
  uint64_t sample_count_ = 0;
};

}  // namespace keras_notes
