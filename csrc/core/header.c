#include "core/header.h"

#include <stdlib.h>
#include <string.h>

enum { RECENT_FORMS = 256, LONGEST_NUMBER = 18 }; /* so an offset is below the limit of 2^60 */

typedef struct {
    int64_t start, size, index;
} form;

typedef struct {
    npar_header *header;
    const char *at, *end;
    int64_t forms;
    form recent[RECENT_FORMS]; /* by hash; a form that was pushed out is listed again */
    bool exhausted;
} scanner;

static void append(scanner *s, npar_list *list, const void *data, int64_t size) {
    char *items = npar_list_reserve(list, size, 1);
    s->exhausted |= !items;
    if (!items) return;
    memcpy(items + list->count, data, (size_t)size);
    list->count += size;
}

static void skip_space(scanner *s) {
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\n' || *s->at == '\r' || *s->at == '\t')) s->at++;
}

static bool take(scanner *s, char mark) {
    skip_space(s);
    if (s->at == s->end || *s->at != mark) return false;
    s->at++;
    return true;
}

/* From behind the opening quote to behind the closing one. */
static bool skip_text(scanner *s) {
    while (s->at < s->end) {
        char next = *s->at++;
        if (next == '"') return true;
        if (next == '\\' && s->at < s->end) s->at++;
    }
    return false;
}

/* What follows it, such as a fraction or more digits, is for the caller to find. */
static bool take_number(scanner *s, int64_t *number) {
    skip_space(s);
    const char *first = s->at;
    for (*number = 0; s->at < s->end && *s->at >= '0' && *s->at <= '9'; s->at++) {
        if (s->at - first == LONGEST_NUMBER || (s->at > first && *first == '0')) return false;
        *number = *number * 10 + (*s->at - '0');
    }
    return s->at > first;
}

/* Behind a text that starts at `key`. Moves on only if it finds the offsets. */
static bool take_offsets(scanner *s, const char *key, int64_t *begin, int64_t *end) {
    static const char wanted[] = "\"data_offsets\"";
    const char *before = s->at;
    if (s->at - key == sizeof wanted - 1 && !memcmp(key, wanted, sizeof wanted - 1) && take(s, ':') &&
        take(s, '[') && take_number(s, begin) && take(s, ',') && take_number(s, end) && take(s, ']') &&
        *begin <= *end)
        return true;
    s->at = before;
    return false;
}

static void append_offsets(scanner *s, int64_t size) {
    char digits[LONGEST_NUMBER + 1], *first = digits + sizeof digits;
    *--first = ']';
    do {
        *--first = (char)('0' + size % 10);
        size /= 10;
    } while (size);
    append(s, &s->header->forms, ":[0,", 4);
    append(s, &s->header->forms, first, digits + sizeof digits - first);
}

/* Appends the value that starts here to the forms, up to the comma or the brace behind it. */
static bool copy_form(scanner *s, int64_t *moved) {
    skip_space(s);
    const char *start = s->at, *copied = s->at;
    for (int64_t depth = 0; s->at < s->end;) {
        const char *mark = s->at;
        bool closes = *mark == '}' || *mark == ']';
        if (!depth && (closes || *mark == ',')) {
            append(s, &s->header->forms, copied, mark - copied);
            return mark > start;
        }
        s->at++;
        depth += (*mark == '{' || *mark == '[') - closes;
        if (*mark != '"') continue;
        if (!skip_text(s)) return false;
        const char *behind = s->at;
        int64_t begin = 0, end = 0;
        if (depth == 1 && copied == start && take_offsets(s, mark, &begin, &end)) {
            append(s, &s->header->forms, copied, behind - copied);
            append_offsets(s, end - begin);
            *moved = begin;
            copied = s->at;
        }
    }
    return false;
}

/* The index of the last form, which starts at `start`. It is taken off again if it is a recent one. */
static int64_t index_of_last(scanner *s, int64_t start) {
    npar_list *forms = &s->header->forms;
    const char *all = forms->items;
    int64_t size = forms->count - start;
    uint32_t hash = 0;
    for (int64_t i = start; i < forms->count; i++) hash = hash * 31 + (uint8_t)all[i];
    form *known = &s->recent[hash % RECENT_FORMS];
    if (known->size == size && !memcmp(all + known->start, all + start, (size_t)size))
        forms->count = start - 1;
    else
        *known = (form){start, size, s->forms++};
    return known->index;
}

static bool fold_entry(scanner *s) {
    npar_header *header = s->header;
    if (!take(s, '"')) return false;
    const char *name = s->at - 1;
    if (!skip_text(s)) return false;
    if (header->rows.count) {
        append(s, &header->names, ",", 1);
        append(s, &header->forms, ",", 1);
    }
    append(s, &header->names, name, s->at - name);
    int64_t start = header->forms.count, row[2] = {0};
    if (!take(s, ':') || !copy_form(s, &row[1]) || s->exhausted) return false;
    row[0] = index_of_last(s, start);
    append(s, &header->rows, row, sizeof row);
    return !s->exhausted;
}

npar_header_status npar_header_fold(npar_header *header, const char *text, int64_t size, int64_t most) {
    *header = (npar_header){0};
    scanner s = {.header = header, .at = text, .end = text + size};
    if (!take(&s, '{')) return NPAR_HEADER_NO_OBJECT;
    for (int64_t count = 0; !take(&s, '}'); count++) {
        if ((count && !take(&s, ',')) || !fold_entry(&s))
            return s.exhausted ? NPAR_HEADER_EXHAUSTED : NPAR_HEADER_NO_OBJECT;
        if (count == most) return NPAR_HEADER_TOO_LONG;
    }
    skip_space(&s);
    return s.at == s.end ? NPAR_HEADER_FOLDED : NPAR_HEADER_NO_OBJECT;
}

void npar_header_free(npar_header *header) {
    free(header->names.items);
    free(header->forms.items);
    free(header->rows.items);
}
