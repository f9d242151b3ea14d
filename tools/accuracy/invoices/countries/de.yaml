locale: de_DE
currency: EUR
tax_rates: [19, 7]
money_formats: ["{} €", "{} EUR", "EUR {}"]
date_formats: [dd.MM.y, dd.MM.y, d. MMMM y, dd.MM.yy]
invoice_numbers: ["RE-{year}-####", "{year}/0###", "R1#####", "90######"]
order_numbers: ["B-#####", "45000#####", "EK{year}-###"]
tax_ids: ["DE2########", "DE 3## ### ###"]
accounts: ["DE## 6### #### #### #### ##", "DE##3#################"]
phones: ["030 23125 ###", "+49 69 90009-###"]
banks: ["Volksbank Erlengrund, BIC GENODEF1ERX", "Sparkasse Lindach-Au, BIC SOLADES1LXA"]
registrations: ["Amtsgericht Kassel, HRB 1####", "Handelsregister HRB 7####"]
names: [Brückner, Rothenfels, Weißdorn, Kienzle & Maurer, Nordhain, Östreicher, Lindauer, Falkenried]
vendors: ["{} Bürotechnik GmbH", "{} Systemhaus GmbH & Co. KG", "{} Objekteinrichtung AG"]
customers: ["{} Maschinenbau GmbH", "Autohaus {} KG", "{} Spedition e.K.", "Bäckerei {} OHG"]
streets: ["Industriestraße 1#", "Am Mühlbach 2#", "Gutenbergstr. 4#"]
towns: [34117 Kassel, 70565 Stuttgart, 04109 Leipzig, 48155 Münster]
units: {piece: Stk., box: Karton, hour: Std., length: m}
goods:
  paper: Kopierpapier A4, 80 g/m²
  toner: "Tonerkartusche TK-5##, schwarz"
  cable: Verlegekabel Cat. 7
  monitor: "Monitor 27 Zoll, Typ V###"
  chair: "Bürodrehstuhl E## mit Netzrücken, Synchronmechanik, verstellbaren Armlehnen und Rollen für harte Böden"
  lamp: "LED-Schreibtischleuchte L###"
  folders: Ordner, 80 mm breit
  fitting: Montage vor Ort
  support: Wartung der Arbeitsplatzrechner einschließlich Sicherheitsupdates und Prüfung der Datensicherung
  training: Anwenderschulung
  book: Fachbuch Arbeitsschutz
labels:
  title: [Rechnung, RECHNUNG]
  number: [Rechnungsnummer, Rechnungs-Nr., Rechnung Nr., Belegnummer]
  date: [Rechnungsdatum, Datum, Belegdatum]
  due: [Fällig am, Zahlbar bis, Fälligkeitsdatum]
  order: [Ihre Bestellnummer, Bestell-Nr., Ihre Bestellung]
  customer_number: [Kundennummer, Kunden-Nr., Kd.-Nr.]
  delivery: [Lieferdatum, Leistungsdatum]
  vendor: [Rechnungssteller, Lieferant, Verkäufer]
  customer: [Rechnungsempfänger, Rechnungsanschrift, Kunde]
  ship_to: [Lieferanschrift, Lieferadresse]
  tax_id: [USt-IdNr., USt-ID, Umsatzsteuer-ID]
  customer_tax_id: [Ihre USt-IdNr., USt-IdNr. des Kunden]
  phone: [Tel., Telefon]
  account: [IBAN]
  position: [Pos., Nr.]
  article: [Art.-Nr., Artikelnr.]
  description: [Bezeichnung, Beschreibung, Leistung]
  quantity: [Menge, Anzahl]
  unit: [Einheit, ME]
  unit_price: [Einzelpreis, E-Preis, Preis/Einheit]
  tax_rate: [MwSt., USt. %]
  amount: [Gesamtpreis, Betrag, Gesamt, G-Preis]
  subtotal: [Nettobetrag, Summe netto, Zwischensumme, Warenwert netto]
  tax: ["zzgl. {rate} % MwSt.", "Umsatzsteuer {rate} %", "{rate} % USt."]
  tax_total: [Umsatzsteuer gesamt, Summe MwSt.]
  total: [Rechnungsbetrag, Gesamtbetrag, Summe brutto, Endbetrag]
  prepaid: [abzüglich Anzahlung, Bereits gezahlt]
  balance: [Restbetrag, Noch zu zahlen, Zahlbetrag]
  carried: [Übertrag]
  page: ["Seite {page} von {pages}", "Seite {page}/{pages}"]
  subject: ["Rechnung Nr. {number} vom {date}", "Rechnung {number} vom {date}"]
  opening: ["Sehr geehrte Damen und Herren, für unsere Lieferungen und Leistungen berechnen wir Ihnen:"]
  order_sentence: ["Wir danken für Ihre Bestellung {order}.", "Grundlage ist Ihre Bestellung Nr. {order}."]
  due_sentence: ["Bitte überweisen Sie den Betrag bis zum {due}.", "Zahlbar ohne Abzug bis {due}."]
  terms_sentence: ["Zahlbar innerhalb von {days} Tagen ohne Abzug.", "Zahlungsziel: {days} Tage netto"]
  closing: [Mit freundlichen Grüßen, Vielen Dank für Ihren Auftrag.]
