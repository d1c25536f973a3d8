#include "race_log.h"

#include <algorithm>
#include <cstdio>

namespace simcuda {
namespace {

std::string json_text(const std::string& text) {
  std::string json = "\"";
  for (const unsigned char each : text) {
    char escaped[8] = {static_cast<char>(each)};
    if (each < ' ' || each == '"' || each == '\\') std::snprintf(escaped, sizeof escaped, "\\u%04x", each);
    json += escaped;
  }
  return json + '"';
}

std::string json_list(const std::vector<std::string>& items) {
  std::string json = "[";
  for (const std::string& item : items) json += (json.size() > 1 ? "," : "") + item;
  return json + "]";
}

std::string json_stack(const PythonStack& stack) {
  std::vector<std::string> frames;
  for (const Frame* frame : stack) {
    frames.push_back(
        json_list({json_text(frame->file), std::to_string(frame->line), json_text(frame->function)}));
  }
  return json_list(frames);
}

std::string json_access(const Access& access, const char* kind) {
  std::vector<std::string> shape;
  for (const int64_t size : access.touch.shape) shape.push_back(std::to_string(size));
  const Call& call = *access.call;
  return json_list({json_text(call.name), json_text(kind), std::to_string(call.device),
                    std::to_string(call.stream_number), json_list(shape), json_stack(call.stack)});
}

const char* kind_of(const Access& access, Conflict conflict = Conflict::SameBytes) {
  if (conflict != Conflict::SameBytes) return conflict == Conflict::Reuse ? "reuse" : "free";
  return access.touch.writes ? "write" : "read";
}

std::string identity_of(const Call& call) {
  std::string key = call.name + std::to_string(call.device) + (call.stream_number ? "s" : "d");
  return key.append(reinterpret_cast<const char*>(call.stack.data()), call.stack.size() * sizeof(Frame*));
}

}  // namespace

void RaceLog::add(Conflict conflict, const Extent& storage, const Access& first, const Access& second,
                  const PythonStack& freed_at) {
  const char *first_kind = kind_of(first), *second_kind = kind_of(second, conflict);
  const std::string key = first_kind + identity_of(*first.call) + second_kind + identity_of(*second.call);
  const auto [entry, added] = index_by_key_.try_emplace(key, entries_.size());
  if (!added) {
    ++entries_[entry->second].count;
    return;
  }
  uintptr_t start = first.touch.bytes.start(), end = first.touch.bytes.end();
  if (conflict == Conflict::SameBytes) {
    start = std::max(start, second.touch.bytes.start());
    end = std::min(end, second.touch.bytes.end());
  }
  using std::to_string;
  const std::string place = json_list({to_string(storage.device), to_string(storage.start),
                                       to_string(storage.size), to_string(start - storage.start),
                                       to_string(end - storage.start), to_string(storage.copied_from)});
  entries_.push_back({json_list({place, json_access(first, first_kind),
                                 json_access(second, second_kind), json_stack(freed_at)}),
                      1});
}

std::string RaceLog::take() {
  std::vector<std::string> races;
  for (const Entry& entry : entries_) {
    races.push_back(json_list({entry.fields, std::to_string(entry.count)}));
  }
  *this = {};
  return json_list(races);
}

}  // namespace simcuda
