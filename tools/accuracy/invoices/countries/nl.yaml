locale: nl_NL
currency: EUR
tax_rates: [21, 9]
money_formats: ["€ {}", "€ {}", "EUR {}"]
date_formats: [dd-MM-y, d-M-y, d MMMM y, d MMM y]
invoice_numbers: ["{year}-0###", "F{year}####", "VF1#####"]
order_numbers: ["IO-#####", "PO{year}###", "45000#####"]
tax_ids: ["NL8########B01", "NL 8###.##.###.B01"]
accounts: ["NL## VLDB 0### #### ##", "NL##VLDB0#########"]
phones: ["030 - 2## ## ##", "+31 (0)40 2## ####"]
banks: ["Veldhoek Bank, BIC VLDBNL2A"]
registrations: ["KvK 3#######", "KvK-nummer: 6#######"]
names: [Van Oosterhout, Duinzicht, De Wilde & Smits, Veenstra, IJsselhof, Hoogendijk, Terpstra, Maasoever]
vendors: ["{} Kantoorinrichting B.V.", "{} Automatisering BV", "{} Techniek V.O.F."]
customers: ["Bouwbedrijf {} B.V.", "{} Transport N.V.", "Tandartspraktijk {}", "Kwekerij {} B.V."]
streets: ["Nijverheidsweg 1#", "Kanaalstraat 4#a", "Molenlaan 2##"]
towns: [3542 AD Utrecht, 5651 GH Eindhoven, 8013 PM Zwolle, 9723 BK Groningen]
units: {piece: stuks, box: doos, hour: uur, length: m}
goods:
  paper: Kopieerpapier A4, 80 grams
  toner: "Toner zwart TK-5##"
  cable: Netwerkkabel Cat6
  monitor: "Beeldscherm 27 inch V###"
  chair: "Bureaustoel E## met netbespanning, verstelbare lendensteun, armleggers en wielen voor harde vloeren"
  lamp: "Led-bureaulamp L###"
  folders: Ordners, 80 mm
  fitting: Arbeidsloon montage
  support: Periodiek onderhoud van de werkplekken, inclusief beveiligingsupdates en controle van de back-ups
  training: Gebruikerstraining
  book: Handboek veilig werken
labels:
  title: [FACTUUR, Factuur]
  number: [Factuurnummer, Factuurnr., Factuur nr.]
  date: [Factuurdatum, Datum]
  due: [Vervaldatum, Betalen voor, Uiterste betaaldatum]
  order: [Uw ordernummer, Inkoopordernummer, Uw bestelnummer, Inkooporder]
  customer_number: [Debiteurnummer, Klantnummer, Debiteurnr.]
  delivery: [Leverdatum, Afleverdatum]
  vendor: [Van, Leverancier, Afzender]
  customer: [Aan, Factuuradres, Klant, Factuur aan]
  ship_to: [Afleveradres, Bezorgadres]
  tax_id: [Btw-nummer, BTW nr., Btw-id]
  customer_tax_id: [Uw btw-nummer, Btw-nr. klant]
  phone: [Tel., Telefoon]
  account: [IBAN, Rekeningnummer]
  position: [Nr., Regel]
  article: [Artikelnr., Code]
  description: [Omschrijving, Beschrijving]
  quantity: [Aantal, Hoeveelheid]
  unit: [Eenheid, Eenh.]
  unit_price: [Prijs per stuk, Stukprijs, Prijs, Tarief]
  tax_rate: [Btw, BTW %]
  amount: [Bedrag, Totaal, Bedrag excl. btw]
  subtotal: [Subtotaal, Totaal excl. btw, Totaal exclusief BTW]
  tax: ["Btw {rate}%", "{rate}% btw", "BTW ({rate}%)"]
  tax_total: [Totaal btw]
  total: [Totaal incl. btw, Factuurbedrag, Totaalbedrag, Totaal]
  prepaid: [Reeds betaald, Aanbetaling]
  balance: [Nog te betalen, Te voldoen, Openstaand bedrag]
  carried: [Transport, Subtotaal transport]
  page: ["Pagina {page} van {pages}", "Blad {page}/{pages}"]
  subject: ["Factuur {number} d.d. {date}", "Betreft: factuur {number} van {date}"]
  opening: ["Geachte heer, mevrouw, hierbij brengen wij u het volgende in rekening."]
  order_sentence: ["Deze factuur hoort bij uw bestelling {order}.", "Geleverd volgens uw inkooporder {order}."]
  due_sentence: ["Wij verzoeken u het bedrag vóór {due} over te maken.", "Graag betalen uiterlijk op {due}."]
  terms_sentence: ["Betaling binnen {days} dagen na factuurdatum.", "Betalingstermijn: {days} dagen"]
  closing: [Met vriendelijke groet, Op al onze leveringen zijn onze algemene voorwaarden van toepassing.]
