#include "core/archive.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/crc32.h"

/* The sizes of the records, without the names and extra fields behind them. */
enum { LOCAL = 30, CENTRAL = 46, END = 22, END64 = 56, LOCATOR = 20 };
enum { LONGEST_COMMENT = 0xFFFF, ENCRYPTED = 1, ZIP64_FIELD = 1, BYTEORDER_BYTES = 16 };
#define WIDE 0xFFFFFFFF /* in a 32-bit field: see the ZIP64 field */
#define TEXT(literal) ((npar_bytes){literal, sizeof(literal) - 1})

typedef struct {
    npar_archive *archive;
    const npar_archive_source *source;
    npar_stretch directory;
    npar_bytes top;
} reader;

__attribute__((format(printf, 2, 3))) static bool refuse(reader *r, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(r->archive->problem, sizeof r->archive->problem, format, arguments);
    va_end(arguments);
    r->archive->verdict = NPAR_MALFORMED;
    return false;
}

static bool points_past(reader *r) {
    return refuse(r, "its zip records point past its %lld bytes", (long long)r->source->size);
}

static int64_t number(const char *at, int size) {
    uint64_t value = 0;
    for (int i = 0; i < size; i++) value |= (uint64_t)(uint8_t)at[i] << 8 * i;
    return value < NPAR_LARGEST_ARCHIVE ? (int64_t)value : NPAR_LARGEST_ARCHIVE;
}

static bool starts_with(npar_bytes bytes, npar_bytes start) {
    return bytes.size >= start.size && !memcmp(bytes.data, start.data, (size_t)start.size);
}

static bool equal(npar_bytes a, npar_bytes b) { return a.size == b.size && starts_with(a, b); }

static const char *fetch(reader *r, const npar_stretch *stretches, int64_t count) {
    const char *data = r->source->fetch(r->source->context, stretches, count);
    if (!data) r->archive->verdict = NPAR_ABANDONED;
    return data;
}

static const char *bytes_at(reader *r, npar_stretch stretch) {
    const npar_archive_source *source = r->source;
    int64_t end = stretch.offset + stretch.size, tail_start = source->size - source->tail.size;
    if (end > source->size) {
        points_past(r);
        return NULL;
    }
    if (end <= source->head.size) return source->head.data + stretch.offset;
    if (stretch.offset >= tail_start) return source->tail.data + (stretch.offset - tail_start);
    return fetch(r, &stretch, 1);
}

/* ---- The directory ---- */

static int64_t last_end_record(npar_bytes tail) {
    int64_t at = tail.size - END;
    while (at >= 0 && memcmp(tail.data + at, "PK\5\6", 4) != 0) at--;
    return at;
}

static bool read_zip64_end(reader *r, int64_t end) {
    if (end < LOCATOR) return true;
    const char *locator = bytes_at(r, (npar_stretch){end - LOCATOR, LOCATOR});
    if (!locator || memcmp(locator, "PK\6\7", 4) != 0) return locator;
    int64_t at = number(locator + 8, 8);
    const char *record = bytes_at(r, (npar_stretch){at, END64});
    if (!record) return false;
    r->directory = (npar_stretch){number(record + 48, 8), number(record + 40, 8)};
    if (memcmp(record, "PK\6\6", 4) != 0 || at < r->directory.offset + r->directory.size)
        return refuse(r, "its ZIP64 end record is damaged");
    return true;
}

static bool find_directory(reader *r) {
    int64_t size = r->source->size;
    npar_bytes tail = r->source->tail;
    int64_t at = last_end_record(tail);
    if (at < 0) {
        tail.size = size < END + LONGEST_COMMENT ? size : END + LONGEST_COMMENT;
        tail.data = bytes_at(r, (npar_stretch){size - tail.size, tail.size});
        if (!tail.data) return false;
        at = last_end_record(tail);
    }
    if (at < 0)
        return refuse(r,
                      "it is truncated: its %lld bytes end before the zip directory; fetch or save it again",
                      (long long)size);
    r->directory = (npar_stretch){number(tail.data + at + 16, 4), number(tail.data + at + 12, 4)};
    int64_t end = size - tail.size + at;
    if (!read_zip64_end(r, end)) return false;
    if (r->directory.size > NPAR_DIRECTORY_BYTES)
        return refuse(r, "its zip directory claims %lld bytes, and the limit is %d",
                      (long long)r->directory.size, NPAR_DIRECTORY_BYTES);
    return r->directory.offset + r->directory.size <= end || points_past(r);
}

/* Replaces the values that did not fit in 32 bits with those of the ZIP64 field among the `extra` ones. */
static bool widen(reader *r, npar_zip_member *member, npar_bytes extra) {
    int64_t at = 0;
    while (at + 4 <= extra.size && number(extra.data + at, 2) != ZIP64_FIELD)
        at += 4 + number(extra.data + at + 2, 2);
    if (at + 4 > extra.size) return true;
    int64_t end = at + 4 + number(extra.data + at + 2, 2);
    int64_t *values[] = {&member->size, &member->stored_size, &member->offset};
    at += 4;
    for (int i = 0; i < 3; i++) {
        if (*values[i] != WIDE) continue;
        if (at + 8 > end || at + 8 > extra.size)
            return refuse(r, "a ZIP64 field of its directory is too short");
        *values[i] = number(extra.data + at, 8);
        at += 8;
    }
    return true;
}

/* Passes over a member that is not in the top folder, which is that of the first. */
static bool add_member(reader *r, const char *entry) {
    npar_list *members = &r->archive->members;
    npar_bytes path = {entry + CENTRAL, number(entry + 28, 2)};
    const char *end = path.data + path.size, *slash = memchr(path.data, '/', (size_t)path.size);
    npar_bytes top = {path.data, (slash ? slash : end) - path.data};
    npar_zip_member member = {
        .name = slash ? (npar_bytes){slash + 1, end - slash - 1} : (npar_bytes){end, 0},
        .offset = number(entry + 42, 4),
        .size = number(entry + 24, 4),
        .stored_size = number(entry + 20, 4),
        .crc = (uint32_t)number(entry + 16, 4),
        .method = (uint16_t)number(entry + 10, 2),
        .flags = (uint16_t)number(entry + 8, 2),
    };
    if (!widen(r, &member, (npar_bytes){end, number(entry + 30, 2)})) return false;
    if (!members->count) r->top = top;
    if (!equal(top, r->top)) return true;
    if (members->count == NPAR_MEMBERS)
        return refuse(r, "it has more members than the limit of %d", NPAR_MEMBERS);
    npar_zip_member *slot = npar_list_push(members, sizeof member);
    if (slot)
        *slot = member;
    else
        r->archive->verdict = NPAR_EXHAUSTED;
    return slot;
}

static int by_name(const void *first, const void *second) {
    npar_bytes a = ((const npar_zip_member *)first)->name, b = ((const npar_zip_member *)second)->name;
    int order = memcmp(a.data, b.data, (size_t)(a.size < b.size ? a.size : b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static bool list_members(reader *r) {
    const char *entry = bytes_at(r, r->directory);
    if (!entry) return false;
    for (int64_t left = r->directory.size; left;) {
        bool is_entry = left >= CENTRAL && !memcmp(entry, "PK\1\2", 4);
        int64_t size =
            is_entry ? CENTRAL + number(entry + 28, 2) + number(entry + 30, 2) + number(entry + 32, 2) : 0;
        if (!is_entry || size > left) return refuse(r, "its zip directory is damaged");
        if (!add_member(r, entry)) return false;
        entry += size;
        left -= size;
    }
    npar_zip_member *members = r->archive->members.items;
    int64_t count = r->archive->members.count;
    if (count) qsort(members, (size_t)count, sizeof *members, by_name);
    for (int64_t i = 1; i < count; i++) {
        r->archive->culprit = members[i].name;
        if (equal(members[i - 1].name, members[i].name)) return refuse(r, "it has two members named {}");
    }
    return true;
}

/* ---- Members ---- */

/* Where its local header is, up to the end of its name. */
static npar_stretch header_of(const reader *r, const npar_zip_member *member) {
    return (npar_stretch){member->offset, LOCAL + r->top.size + 1 + member->name.size};
}

static bool check_entry(reader *r, const npar_zip_member *member) {
    r->archive->culprit = member->name;
    if (member->method || member->flags & ENCRYPTED)
        return refuse(
            r, "its member {} is %s, which torch.save never does; load it with torch and save it again",
            member->method ? "compressed" : "encrypted");
    npar_stretch header = header_of(r, member);
    if (member->stored_size != member->size || header.offset + header.size > r->directory.offset)
        return refuse(r, "the directory entry of its member {} is damaged");
    return true;
}

static bool pass_header(reader *r, npar_zip_member *member, const char *header) {
    r->archive->culprit = member->name;
    int64_t size = header_of(r, member).size;
    const char *slash = header + LOCAL + r->top.size;
    if (memcmp(header, "PK\3\4", 4) != 0 || number(header + 26, 2) != size - LOCAL ||
        !equal((npar_bytes){header + LOCAL, r->top.size}, r->top) || *slash != '/' ||
        !equal((npar_bytes){slash + 1, member->name.size}, member->name))
        return refuse(r, "the header of its member {} is damaged");
    member->offset += size + number(header + 28, 2);
    if (member->offset + member->size > r->directory.offset)
        return refuse(r, "its member {} claims %lld bytes, which run past the end", (long long)member->size);
    return true;
}

/* The local headers of several members, joined, with one pass over the source. */
static const char *headers_of(reader *r, const npar_zip_member *members, int64_t count) {
    if (count == 1) return bytes_at(r, header_of(r, members));
    npar_stretch *stretches = npar_sys_zeroed(count, sizeof *stretches);
    if (!stretches) {
        r->archive->verdict = NPAR_EXHAUSTED;
        return NULL;
    }
    for (int64_t i = 0; i < count; i++) stretches[i] = header_of(r, &members[i]);
    const char *headers = fetch(r, stretches, count);
    free(stretches);
    return headers;
}

static bool locate(reader *r, npar_zip_member *members, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (!check_entry(r, &members[i])) return false;
    const char *header = headers_of(r, members, count);
    for (int64_t i = 0; header && i < count; i++) {
        if (!pass_header(r, &members[i], header)) return false;
        header += header_of(r, &members[i]).size;
    }
    return header;
}

static npar_zip_member *member_named(const reader *r, npar_bytes name) {
    const npar_list *members = &r->archive->members;
    if (!members->count) return NULL;
    npar_zip_member key = {.name = name};
    return bsearch(&key, members->items, (size_t)members->count, sizeof key, by_name);
}

static bool read_member(reader *r, npar_zip_member *member, int limit, npar_bytes *content) {
    if (!locate(r, member, 1)) return false;
    if (member->size > limit)
        return refuse(r, "its member {} has %lld bytes, and the limit is %d", (long long)member->size, limit);
    *content = (npar_bytes){bytes_at(r, (npar_stretch){member->offset, member->size}), member->size};
    if (content->data && member->crc && npar_crc32(content->data, content->size) != member->crc)
        return refuse(r, "its member {} is damaged: the CRC-32 does not match");
    return content->data;
}

static bool check_byte_order(reader *r) {
    npar_zip_member *member = member_named(r, TEXT("byteorder"));
    npar_bytes order = TEXT("little");
    if (member && !read_member(r, member, BYTEORDER_BYTES, &order)) return false;
    return equal(order, TEXT("little")) ||
           refuse(r, "it is big-endian; save it again with torch on a little-endian machine");
}

static bool read_pickle(reader *r) {
    npar_zip_member *member = member_named(r, TEXT("data.pkl"));
    if (!member) return refuse(r, "it has no member 'data.pkl'");
    return read_member(r, member, NPAR_PICKLE_BYTES, &r->archive->pickle);
}

static void locate_storages(reader *r) {
    npar_archive *archive = r->archive;
    for (int64_t i = 0; i < archive->members.count; i++) {
        npar_zip_member *member = (npar_zip_member *)archive->members.items + i;
        if (!starts_with(member->name, TEXT("data/")) || equal(member->name, TEXT("data/"))) continue;
        if (!archive->storage_count++) archive->storages = member;
    }
    if (archive->storage_count) locate(r, archive->storages, archive->storage_count);
}

void npar_archive_read(npar_archive *archive, const npar_archive_source *source) {
    *archive = (npar_archive){.culprit = TEXT("")};
    reader r = {.archive = archive, .source = source, .top = TEXT("")};
    if (!starts_with(source->head, TEXT("PK\3\4")))
        refuse(&r, "it does not start as a zip archive does");
    else if (find_directory(&r) && list_members(&r) && check_byte_order(&r) && read_pickle(&r))
        locate_storages(&r);
}

void npar_archive_free(npar_archive *archive) { free(archive->members.items); }
